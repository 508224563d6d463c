"""Pods as network namespaces: a bridge for each network, and no route to anything else.

    with Pods(2, tmp_path) as pods:
        results = pods.run_all([sys.executable, "-m", "harness.run", "recipe.yaml"])

Pod `i` is called `pod-i`, and has 198.18.<network>.<i + 1> on each of its NICs.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.commands import wait_until
from tests.rigs.nodes import Nodes

NICS = ("eth0", "xgbe2", "xgbe3", "xgbe4", "xgbe5")
MASTER_PORT = 8090
STORE_PORT = 8091
_SIDECAR_PORT = 15006
# `ip netns exec` makes a mount namespace, so these mounts stay inside the pod.
_ENTER = 'hostname "$1" && mount --bind "$2" /etc/hosts && mount --bind "$3" /etc/resolv.conf && shift 3 && exec "$@"'


def address(pod, network=0):
    return f"198.18.{network}.{pod + 1}"


class Pods(Nodes):
    def __init__(self, count, folder, nics=NICS):
        super().__init__(count, folder)
        self.nics = nics
        self._prefix = f"fh{os.urandom(3).hex()}"
        self.switch = f"{self._prefix}-switch"
        self.hostnames = [f"pod-{pod}" for pod in range(count)]
        self._hosts = []

    def __enter__(self):
        if os.geteuid() or not shutil.which("ip") or not shutil.which("nft"):
            pytest.skip("pods need root, iproute2 and nftables")
        try:
            self._build()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        super().__exit__()
        names = [self.switch, *self._hosts, *map(self.namespace, range(self.count))]
        subprocess.run(["ip", "-force", "-batch", "-"], input="".join(f"netns del {n}\n" for n in names), text=True)

    def namespace(self, pod):
        return f"{self._prefix}-{pod}"

    def pids(self, pod):
        listed = subprocess.run(["ip", "netns", "pids", self.namespace(pod)], capture_output=True, text=True)
        return [int(pid) for pid in listed.stdout.split()]

    def set_hosts(self, pod, **changes):
        """Maps every pod's name to its first NIC. `pod_0=None` removes a name; the file changes in place."""
        names = {f"pod-{each}": address(each) for each in range(self.count)}
        names |= {name.replace("_", "-"): value for name, value in changes.items()}
        lines = ["127.0.0.1 localhost", *(f"{value} {name}" for name, value in names.items() if value)]
        (self.folder / f".hosts-{pod}").write_text("\n".join(lines) + "\n")

    def ip(self, pod, *commands):
        self._batch(self.namespace(pod), commands)

    def sysctl(self, pod, *settings):
        for name, value in (setting.split("=") for setting in settings):
            self.inside(pod, "tee", "/proc/sys/" + name.replace(".", "/"), input=value)

    def inside(self, pod, *command, input=None):
        entered = ["ip", "netns", "exec", self.namespace(pod), *command]
        return subprocess.run(entered, input=input, text=True, check=True, stdout=subprocess.PIPE).stdout

    def firewall(self, pod, *rules, hook="input", kind="filter", priority=0):
        chain = f"chain {kind}_{hook} {{ type {kind} hook {hook} priority {priority};\n" + "\n".join(rules) + "\n}"
        self.inside(pod, "nft", "-f", "-", input=f"table ip faults {{\n{chain}\n}}\n")

    def clear_firewall(self, pod):
        self.inside(pod, "nft", "flush", "ruleset")

    def sidecar(self, pod, match=f"tcp dport {STORE_PORT}", idle_s=2):
        """A transparent proxy for the matching incoming connections, which closes idle ones."""
        proxy = self.start(pod, [sys.executable, Path(__file__).with_name("sidecar.py"), _SIDECAR_PORT, idle_s])
        proxy.wait_for("ready")
        self.firewall(pod, f'iifname != "lo" {match} redirect to :{_SIDECAR_PORT}', hook="prerouting", kind="nat")

    def forgetful_firewall(self, pod, action, port=STORE_PORT, idle_s=2):
        """Forgets idle flows, then meets their packets with `action`: "drop" or "reject with tcp reset"."""
        self.firewall(pod, f'iifname != "lo" tcp dport {port} ct state invalid {action}')
        timeout = f"net.netfilter.nf_conntrack_tcp_timeout_established={idle_s}"
        self.sysctl(pod, "net.netfilter.nf_conntrack_tcp_loose=0", timeout)

    def black_hole(self, pod, nic):
        """Loses the large packets that come to this pod's NIC."""
        for each in range(self.count):
            self.ip(each, f"link set {nic} gso_max_segs 1")
        self.firewall(pod, f'iifname "{nic}" meta length > 1400 drop')

    def set_mtu(self, pod, nic, mtu):
        self.ip(pod, f"link set {nic} mtu {mtu}")
        self._batch(self.switch, [f"link set p{pod}n{self.nics.index(nic)} mtu {mtu}"])

    def behind_nat(self, pod, public, private, published_port):
        """Puts a host between the pod's first NIC and the network, as Docker's default bridge does."""
        host, gateway = self.namespace(f"host{pod}"), private.rpartition(".")[0] + ".1"
        self._hosts.append(host)
        self._batch(None, [f"netns add {host}"])
        uplink = f"link add up{pod} master br0 up type veth peer name uplink netns {host}"
        self._batch(self.switch, [f"link set p{pod}n0 netns {host}", uplink])
        inside, outside = f"addr add {gateway}/24 dev p{pod}n0", f"addr add {public}/24 dev uplink"
        self._batch(host, [inside, outside, f"link set p{pod}n0 up", "link set uplink up"])
        self.sysctl(f"host{pod}", "net.ipv4.ip_forward=1")
        publish = f'iifname "uplink" tcp dport {published_port} dnat to {private}'
        self.firewall(f"host{pod}", publish, hook="prerouting", kind="nat")
        self.firewall(f"host{pod}", 'oifname "uplink" masquerade', hook="postrouting", kind="nat")
        self.ip(pod, f"route add default via {gateway}")

    def place(self, pod):
        return {"NNODES": self.count, "NODE_RANK": pod, "MASTER_ADDR": "pod-0", "MASTER_PORT": MASTER_PORT}

    def enter(self, pod):
        enter = ["ip", "netns", "exec", self.namespace(pod), "unshare", "--uts", "sh", "-c", _ENTER, "sh"]
        return [*enter, self.hostnames[pod], self.folder / f".hosts-{pod}", self.folder / ".resolv.conf"]

    def _batch(self, namespace, commands):
        scope = ["-n", namespace] if namespace else []
        subprocess.run(["ip", *scope, "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)

    def _build(self):
        pods, networks = range(self.count), list(enumerate(self.nics))
        self._batch(None, [f"netns add {name}" for name in (self.switch, *map(self.namespace, pods))])
        wiring = [f"link add br{network} up type bridge" for network, _ in networks]
        for pod in pods:
            for network, nic in networks:
                peer = f"peer name {nic} netns {self.namespace(pod)}"
                wiring.append(f"link add p{pod}n{network} master br{network} up type veth {peer}")
        self._batch(self.switch, wiring)
        (self.folder / ".resolv.conf").write_text("nameserver 127.0.0.1\noptions timeout:1 attempts:1\n")
        for pod in pods:
            self.set_hosts(pod)
            steps = ("link set {nic} addrgenmode none", "addr add {address}/24 dev {nic}", "link set {nic} up")
            own = [step.format(nic=nic, address=address(pod, network)) for network, nic in networks for step in steps]
            self.ip(pod, "link set lo up", *own)
        self.settle()

    def settle(self):
        """The kernel reports carriers in batches, a second apart."""

        def settled(pod):
            links = self.inside(pod, "ip", "-br", "link").splitlines()
            return not any(" DOWN " in link and "LOWER_UP" in link for link in links)

        for pod in range(self.count):
            wait_until(lambda pod=pod: settled(pod), "carriers")
