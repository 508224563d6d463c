"""Everything that a node can find out alone."""

import asyncio
import socket
from collections.abc import Mapping
from pathlib import Path

from netprobe.observe.cards import cards_on_bus, read_cards
from netprobe.observe.host import read_host, read_versions, resolve_hostname
from netprobe.observe.nics import network_id, read_nics
from netprobe.observe.rdma import read_rdma_ports
from netprobe.observe.xpu_smi import Smi, ask_xpu_smi
from netprobe.place import Place
from netprobe.records import Cards, Node, Wishes
from netprobe.settings import Settings
from netprobe.waiting import in_thread

SOCKET_VARIABLES = ("BKCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
RAIL_VARIABLES = ("BKCL_FORCE_RDMA_NICS_ORDER", "BKCL_RDMA_NICS")


async def observe_node(place: Place, settings: Settings, inherited: Mapping[str, str]) -> Node:
    env = settings.apply_env(inherited)
    hostname = asyncio.ensure_future(resolve_hostname()) if place.nnodes > 1 else None
    smi = None
    if settings.device != "cpu" and cards_on_bus(settings.root):
        off = settings.sysroot or settings.skip_probes
        smi = Smi(failure="vendor programs are turned off") if off else await ask_xpu_smi()
    return await in_thread(_read, place, settings, env, smi, await hostname if hostname else None)


def _read(place: Place, settings: Settings, env: Mapping[str, str], smi: Smi | None, address: str | None) -> Node:
    root: Path = settings.root
    nics = read_nics(root)
    return Node(
        place.rank,
        socket.gethostname(),
        nics,
        network_id(),
        rdma=read_rdma_ports(root, nics),
        cards=read_cards(root, env, smi) if smi else Cards(),
        host=read_host(root, env, settings.output_dir, address),
        wishes=_wishes(settings, env),
        versions=read_versions(),
        agreed={
            **settings.agreed,
            "network.rdma": settings.rdma,
            "--skip-preflight": str(settings.skip_probes),
        },
    )


def _wishes(settings: Settings, env: Mapping[str, str]) -> Wishes:
    forced = {name: value for name in SOCKET_VARIABLES if (value := settings.env.get(name))}
    preferred_by = next((name for name in (*forced, *SOCKET_VARIABLES) if env.get(name)), "")
    rails = next((env[name] for name in RAIL_VARIABLES if env.get(name)), "")
    return Wishes(
        pinned_nic=settings.socket_ifname,
        preferred_nic=env.get(preferred_by),
        preferred_by=preferred_by,
        forced_nics=forced,
        pinned_rails=settings.rdma_nics,
        preferred_rails=[name.strip() for name in rails.split(",") if name.strip()],
    )
