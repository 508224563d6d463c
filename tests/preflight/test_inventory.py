"""Reading cards and RDMA devices from sysfs trees, and from a stand-in for xpu-smi."""

import asyncio
import os

import pytest

from netprobe.observe import xpu_smi
from netprobe.observe.cards import read_cards
from netprobe.observe.host import read_host
from netprobe.observe.rdma import read_rdma_ports
from netprobe.records.inventory import Nic
from tests.rigs.hardware import Sysroot, p800_node, write_xpu_smi

NET1 = Nic("net1", "198.18.1.9")
TOPOLOGY = """\
\t\x1b[4mXPU0\tXPU1\tNIC0\tmlx5_2\tCPU Affinity\tNUMA Affinity\x1b[0m
XPU0\t X \tXL\tSYS\tPIX\t0-51,104-155\t0
XPU1\tXL\t X \tPXB\tNODE\t0-51,104-155\t0
NIC0\tSYS\tPXB\t X \tSYS

Legend:
  XL = card link
NIC Legend:
  NIC0: mlx5_1
"""


def served(sysroot, *nics):
    return [(port.device, port.netdev, port.gid_index) for port in read_rdma_ports(sysroot.root, list(nics))]


def test_the_gid_is_matched_by_address_not_by_another_pods_slot_of_the_same_name(tmp_path):
    sysroot = Sysroot(tmp_path).add_roce("mlx5_0", "net1", "198.18.1.8", physical=False)
    sysroot.add_gids("mlx5_0", "net1", NET1.address, 11)
    assert served(sysroot, NET1) == [("mlx5_0", "net1", 11)]
    assert served(sysroot, Nic("net1", "198.18.1.10")) == [("mlx5_0", None, None)]


def test_a_v1_gid_does_not_count(tmp_path):
    sysroot = Sysroot(tmp_path).add_roce("mlx5_0", "net1", NET1.address)
    sysroot.write("sys/class/infiniband/mlx5_0/ports/1/gid_attrs/types/3", "IB/RoCE v1")
    assert served(sysroot, NET1) == [("mlx5_0", "net1", None)]


def test_a_dead_port_is_traced_through_a_vlan_on_a_bond(tmp_path):
    sysroot = Sysroot(tmp_path).add_roce("mlx5_0", "ens1", None, state="1: DOWN")
    sysroot.link("sys/class/net/net1/lower_bond0", "../bond0")
    sysroot.link("sys/class/net/bond0/lower_ens1", "../ens1")
    [port] = read_rdma_ports(tmp_path, [Nic("ens1", None), Nic("bond0", None), NET1])
    assert (port.netdev, port.state, port.gid_index, port.rate_gbps) == ("net1", "DOWN", None, 200)


def test_distances_come_from_the_pci_tree(tmp_path):
    cards = read_cards(p800_node(tmp_path, 0).root, {}).visible
    assert cards[2].distances == {"mlx5_0": 4, "mlx5_1": 3, "mlx5_2": 0, "mlx5_3": 4, "mlx5_4": 4}


def test_a_container_counts_only_the_cards_that_it_was_given(tmp_path):
    sysroot = Sysroot(tmp_path).add_cards(4)
    sysroot.remove("dev/xpu0")
    sysroot.remove("dev/xpu1")
    cards = read_cards(tmp_path, {})
    assert [(card.index, card.bus_id) for card in cards.visible] == [(0, "0000:43:00.0"), (1, "0000:44:00.0")]
    assert (cards.on_bus, cards.driver) == (4, "5.0.21.21")


@pytest.mark.parametrize(
    ("env", "indexes", "problem"),
    [
        ({"XPU_VISIBLE_DEVICES": "3,1", "CUDA_VISIBLE_DEVICES": "0"}, [3, 1], None),
        ({"CUDA_VISIBLE_DEVICES": "2"}, [2], None),
        ({"XPU_VISIBLE_DEVICES": ""}, [], "blank"),
        ({"XPU_VISIBLE_DEVICES": "0,4"}, [], "from 0 to 3"),
    ],
)
def test_visible_devices(env, indexes, problem, tmp_path):
    cards = read_cards(Sysroot(tmp_path).add_cards(4).root, env)
    assert [card.index for card in cards.visible] == indexes
    assert problem in cards.problem if problem else cards.problem is None


def ask(folder, monkeypatch):
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    return asyncio.run(xpu_smi.run_xpu_smi())


def test_xpu_smi_adds_numbering_health_and_topology(tmp_path, monkeypatch):
    root = p800_node(tmp_path / "root", 0, cards=2).root
    bus_ids = [card.bus_id for card in read_cards(root, {}).visible][::-1]
    write_xpu_smi(tmp_path / "bin", bus_ids, used_mib={1: 90440}, uncorrected={0: 2}, topology=TOPOLOGY)
    cards = read_cards(root, {}, ask(tmp_path / "bin", monkeypatch))
    assert cards.health_unchecked is None
    assert [(c.bus_id, c.used_mib, c.uncorrected_errors) for c in cards.visible] == [
        (bus_ids[0], 0, 2),
        (bus_ids[1], 90440, 0),
    ]
    assert [(card.distances["mlx5_1"], card.distances["mlx5_2"]) for card in cards.visible] == [(4, 0), (1, 3)]


@pytest.mark.parametrize(("script", "says"), [("sleep 600", "did not finish"), ("echo Intel XPU", "no Kunlunxin card")])
def test_an_xpu_smi_that_hangs_or_is_anothers_means_not_checked(script, says, tmp_path, monkeypatch):
    monkeypatch.setattr(xpu_smi, "TIMEOUT_S", 2)
    (tmp_path / "xpu-smi").write_text(f"#!/bin/sh\n{script}\n")
    (tmp_path / "xpu-smi").chmod(0o755)
    cards = read_cards(Sysroot(tmp_path / "root").add_cards(2).root, {}, ask(tmp_path, monkeypatch))
    assert says in cards.health_unchecked
    assert [card.used_mib for card in cards.visible] == [None, None]


@pytest.mark.parametrize(("capabilities", "limit"), [("a80425fb", 65536), ("a80465fb", None)])
def test_ipc_lock_lifts_the_memlock_limit(capabilities, limit, tmp_path):
    sysroot = Sysroot(tmp_path)
    sysroot.write("proc/self/limits", "Max locked memory         65536                65536                bytes")
    sysroot.write("proc/self/status", f"CapEff:\t00000000{capabilities}")
    assert read_host(tmp_path, {}, None, None).memlock_bytes == limit
