"""Turn failed TCP probes into findings, both for faults that stop the job and for those that it can avoid."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from netprobe.decide.blame import Suspect, blame
from netprobe.decide.cluster import Inventories
from netprobe.decide.sockets import Option, Quality, SocketChoice
from netprobe.records.findings import SIDECAR_OPT_OUT, Finding, Severity
from netprobe.records.probes import PAYLOAD_BYTES, Path

HOST_NETWORK_FIX = (
    "Run the containers with `--network host` (Kubernetes: `hostNetwork: true`), or give each an address that its"
    " peers can reach. Publishing ports is not enough: the collectives listen on random ones."
)
_SYMPTOMS = {
    "timeout": "gets no answer, as behind a firewall that drops",
    "refused": "is refused, as by a firewall that rejects",
    "unreachable": "is rejected by a firewall (ICMP), or has no route",
    "reset": "is cut right after connecting",
    "stranger": "is answered by another program",
    "stalled": f"passes small packets but loses full-size ones ({PAYLOAD_BYTES} bytes did not get through)",
    "intercepted": "goes through a proxy or NAT",
}
_CODES = {"stalled": "mtu-black-hole", "intercepted": "tcp-intercepted", "stranger": "tcp-intercepted"}


def path_findings(cluster: Inventories, choice: SocketChoice, store_relay: bool) -> list[Finding]:
    """Return the errors that stop the job. If there are none, return the faults that the job can run with."""
    explainer = _Explainer(cluster, choice, store_relay)
    return list(explainer.errors()) or list(explainer.survivable())


class _Explainer:
    def __init__(self, cluster: Inventories, choice: SocketChoice, store_relay: bool) -> None:
        self._cluster, self._choice, self._store_relay = cluster, choice, store_relay
        self._tested = {
            (path.source, path.node) for own in choice.options.values() for each in own for path in each.probed
        }
        self._needed = {path for option in choice.chosen.values() if option for path in option.needed}

    def errors(self) -> Iterator[Finding]:
        hopeless: list[Path] = []
        wrongly_pinned: dict[str, list[Path]] = defaultdict(list)
        for own, chosen in zip(self._choice.options.values(), self._choice.chosen.values(), strict=True):
            if chosen and chosen.quality == Quality.FAILED:
                working = best_working(own)
                failed = [path for path in chosen.needed if not path.passed]
                (wrongly_pinned[working.nic.name] if working else hopeless).extend(failed)
        for code, suspect, paths in self._suspects(hopeless):
            alone = all(len(self._choice.options[path.node]) == 1 for path in paths)
            message = self._describe(suspect, paths) + ("" if alone else "; no other NIC works either")
            yield Finding(code, "error", suspect.nodes, message, self._fix(code, paths))
        for working_name, failed in wrongly_pinned.items():
            for _, suspect, paths in self._suspects(failed):
                message = f"network.socket_ifname pins a NIC that fails: {self._describe(suspect, paths)}"
                fix = f"{working_name} works: set network.socket_ifname={working_name}, or auto."
                yield Finding("nic-unusable", "error", suspect.nodes, message, fix)

    def survivable(self) -> Iterator[Finding]:
        """Yield the faults that do not stop the job, each with what the job does about it."""
        by_level: dict[Severity, list[Path]] = {"warning": [], "info": []}
        for own, chosen in zip(self._choice.options.values(), self._choice.chosen.values(), strict=True):
            for option in own:
                wanted = chosen is not None and own.index(option) <= own.index(chosen)
                for path in option.probed:
                    if path.outcome != "ok":
                        surprising = wanted or self._on_same_subnet(path.source, option)
                        by_level["warning" if surprising else "info"].append(path)
        for severity, troubled in by_level.items():
            for code, suspect, paths in self._suspects(troubled):
                message = f"{self._describe(suspect, paths)}; {self._remedy(paths)}"
                yield Finding(code, severity, suspect.nodes, message, self._fix(code, paths))

    def _on_same_subnet(self, source: int, option: Option) -> bool:
        """Return whether `source` has a NIC on this NIC's subnet. If not, being unreachable may be intended."""
        return any(not nic.defect and nic.subnet == option.nic.subnet for nic in self._cluster.by_rank[source].nics)

    def _suspects(self, paths: list[Path]) -> Iterator[tuple[str, Suspect, list[Path]]]:
        by_code: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            by_code[_CODES.get(path.outcome, "tcp-blocked")].append(path)
        for code, alike in by_code.items():
            for suspect in blame({(path.source, path.node) for path in alike}, self._tested):
                yield code, suspect, [path for path in alike if (path.source, path.node) in suspect.pairs]

    def _describe(self, suspect: Suspect, paths: list[Path]) -> str:
        outcome = Counter(path.outcome for path in paths).most_common(1)[0][0]
        example = next(path for path in paths if path.outcome == outcome)
        nics = ", ".join(list(dict.fromkeys(path.nic for path in paths))[:8])
        detail = f" ({example.detail})" if example.detail else ""
        return f"TCP {suspect.where} on {nics}, {self._ports(paths)}, {_SYMPTOMS[outcome]}{detail}"

    def _ephemeral(self, path: Path) -> bool:
        return path.port in self._cluster.by_rank[path.node].ephemeral_ports

    def _ports(self, paths: list[Path]) -> str:
        store = sorted({path.port for path in paths if not self._ephemeral(path)})
        ephemeral = [path.port for path in paths if self._ephemeral(path)]
        parts = [f"store port{'s' if len(store) > 1 else ''} {', '.join(map(str, store))}"] if store else []
        return " and ".join(parts + ([f"ephemeral ports such as {min(ephemeral)}"] if ephemeral else []))

    def _remedy(self, paths: list[Path]) -> str:
        if not self._needed.isdisjoint(paths):
            return "no path avoids it, so the job goes through it"
        chosen = [option for rank in sorted({path.node for path in paths}) if (option := self._choice.chosen[rank])]
        names = list(dict.fromkeys(option.nic.name for option in chosen))
        on_rail = any(name in self._cluster.rails[paths[0].node] for name in names)
        store = f" and store port {chosen[0].ports[0]}" if chosen and chosen[0].ports else ""
        return f"the job uses {'the rail ' if on_rail else ''}{', '.join(names[:8])}{store}"

    def _fix(self, code: str, paths: list[Path]) -> str:
        example = paths[0]
        nic = self._cluster.by_rank[example.node].nic(example.nic)
        assert nic
        if code == "mtu-black-hole":
            return (
                f"Raise the MTU along the path to {nic.mtu}, or lower it on every node:"
                f" `ip link set {nic.name} mtu {1500 if nic.mtu > 1500 else 1280}`."
            )
        if code == "tcp-intercepted":
            relay = (
                "The store relay redials if it cuts an idle store connection; the collectives' own are not protected."
                if self._store_relay
                else "It may cut an idle store connection: only `python -m harness.run -- COMMAND` brings the store"
                " relay that survives this."
            )
            return f"Take it out of the path ({SIDECAR_OPT_OUT}). {relay}"
        if self._cluster.behind_nat:
            return f"{HOST_NETWORK_FIX} If MASTER_ADDR is only a Service's address, allow all TCP between the pods."
        if not any(map(self._ephemeral, paths)):
            return f"Open TCP port {example.port} on node 0, or leave the choice to us: network.store_port=auto."
        return (
            "Allow all TCP between the job's nodes, since the collectives listen on random ports: in the"
            f" NetworkPolicy or security group, or with `iptables -I INPUT -p tcp -s {nic.cidr} -j ACCEPT`."
        )


def best_working(options: list[Option]) -> Option | None:
    """Return the best option that passed the probes, or None."""
    working = [option for option in options if option.quality != Quality.FAILED]
    return min(working, key=lambda option: option.quality, default=None)
