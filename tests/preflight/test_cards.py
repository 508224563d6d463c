"""Which cards a container has on a P800 host, in which order, and with which rails."""

import asyncio
import random
import sys
from dataclasses import replace

import pytest

from netprobe.observe import xpu_smi
from netprobe.observe.cards import read_cards
from netprobe.observe.rdma import read_rdma_ports
from netprobe.records.inventory import Host, Nic, Node, RdmaPort, Wishes
from tests.preflight.simulation import EPHEMERAL_PORTS, STORE_PORTS, decide
from tests.rigs.hardware import Sysroot
from tests.rigs.p800_host import BUS_IDS, NICS, RAILS, Numbers, P800Host
from tests.rigs.pods import address

BY_OAM_ID = {"CUDA_DEVICE_ORDER": "OAM_ID"}


def ask(programs):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{programs}:/usr/bin:/bin")
        return asyncio.run(xpu_smi.run_xpu_smi())


def node_on(host, rank=0, env=None):
    nics = [Nic(name, address(rank, network), default_route=network == 0) for network, name in enumerate(NICS)]
    cards = read_cards(host.root, env or {}, ask(host.programs))
    ports = {"ephemeral_ports": EPHEMERAL_PORTS, "store_ports": [] if rank else STORE_PORTS}
    rdma, resolved = read_rdma_ports(host.root, nics), Host(hostname_address=address(rank))
    return Node(rank, f"pod-{rank}", nics, rdma=rdma, cards=cards, host=resolved, **ports)


def verdict_of(*nodes, **settings):
    return decide(list(nodes), lambda *_: "ok", **settings)


def said(verdict, code):
    return [finding for finding in verdict.findings if finding.code == code]


def in_runtime_order(host, env):
    numbers = host.numbers.oam_ids if "CUDA_DEVICE_ORDER" in env else host.numbers.indexes
    return sorted(host.given, key=lambda card: numbers[card])


def test_with_oam_ids_the_real_hosts_cards_keep_their_rails(tmp_path):
    [own] = verdict_of(node_on(P800Host(tmp_path), env=BY_OAM_ID)).assignments
    assert (own.cards, own.rails) == (list(range(8)), [f"bond{card}" for card in (3, 0, 1, 2, 7, 5, 4, 6)])


@pytest.mark.parametrize("seed", range(24))
def test_any_numbering_gives_each_card_its_own_rail_and_counts(seed, tmp_path):
    generator = random.Random(seed)
    given = generator.sample(range(8), 8 if seed % 4 == 0 else generator.randint(1, 7))
    smi = ("all", "own", "renumbered")[seed % 3]
    host = P800Host(tmp_path, given=given, numbers=Numbers.shuffled(seed), smi=smi, driver_files=seed % 2)
    host.uncorrected = {card: card + 1 for card in range(8)}
    host.write_xpu_smi()
    some = {"XPU_VISIBLE_DEVICES": ",".join(map(str, generator.sample(range(len(given)), (len(given) + 1) // 2)))}
    for env in ({}, BY_OAM_ID, some, BY_OAM_ID | some):
        node, physical = node_on(host, env=env), in_runtime_order(host, env)
        [own] = verdict_of(node).assignments
        assert own.rails == [RAILS[physical[index]] for index in own.cards]
        assert len(own.cards) == len(env.get("XPU_VISIBLE_DEVICES", ",".join("x" * len(given))).split(","))
        assert all(card.uncorrected_errors == physical[card.index] + 1 for card in node.cards.visible)
        assert node.cards.numbering_doubt is None


@pytest.mark.parametrize("seed", range(4))
def test_two_hosts_with_other_numberings_meet_on_each_cards_own_rail(seed, tmp_path):
    hosts = [P800Host(tmp_path / str(pod), pod, numbers=Numbers.shuffled(seed * 2 + pod)) for pod in range(2)]
    verdict = verdict_of(*(node_on(host, pod, BY_OAM_ID) for pod, host in enumerate(hosts)), tensor_parallel=4)
    for host, own in zip(hosts, verdict.assignments, strict=True):
        assert [RAILS[in_runtime_order(host, BY_OAM_ID)[index]] for index in own.cards] == own.rails
    assert verdict.assignments[0].rails == verdict.assignments[1].rails
    assert said(verdict, "xpu-link") == []


@pytest.mark.parametrize("smi", ["all", None])
@pytest.mark.parametrize(
    ("rails", "order"),
    [
        ((5, 4, 6, 7, 0, 1, 2, 3), [4, 5, 6, 7, 1, 0, 2, 3]),
        ((0, 1, 2, 4, 3, 5, 6, 7), [0, 1, 2, 3, 4, 5, 6, 7]),
    ],
    ids=["the halves swap", "two cables cross the halves"],
)
def test_reordering_keeps_each_half_together(rails, order, smi, tmp_path):
    hosts = [P800Host(tmp_path / "0", smi=smi), P800Host(tmp_path / "1", 1, rails=rails, smi=smi)]
    assert verdict_of(node_on(hosts[0]), node_on(hosts[1], 1)).assignments[1].cards == order


@pytest.mark.parametrize(
    ("driver_files", "env", "given", "bus_ids"),
    [
        (False, {}, [1, 3], ["", ""]),
        (True, {}, [1, 3], [BUS_IDS[1], BUS_IDS[3]]),
        (True, BY_OAM_ID, range(8), [""] * 8),
    ],
)
def test_a_numbering_that_cannot_be_known_is_said(driver_files, env, given, bus_ids, tmp_path):
    node = node_on(P800Host(tmp_path, given=given, smi=None, driver_files=driver_files), env=env)
    assert [card.bus_id for card in node.cards.visible] == bus_ids
    assert any("numbering is not known" in finding.message for finding in said(verdict_of(node), "not-checked"))


def test_all_cards_in_the_usual_order_need_no_xpu_smi(tmp_path):
    cards = node_on(P800Host(tmp_path, smi=None)).cards
    assert (tuple(card.bus_id for card in cards.visible), cards.on_bus, cards.numbering_doubt) == (BUS_IDS, 8, None)


@pytest.mark.parametrize(
    ("visible", "tp", "warnings"),
    [
        ("0,1,2,3,4,5,6,7", 8, 0),
        ("0,1,2,3,4,5,6,7", 4, 0),
        ("0,1,4,5", 4, 0),
        ("0,5", 2, 0),
        ("3,4", 2, 1),
        ("0,1,2,4", 4, 1),
        ("3,4", 1, 0),
    ],
)
def test_a_tensor_parallel_group_without_a_ring(visible, tp, warnings, tmp_path):
    node = node_on(P800Host(tmp_path), env={"XPU_VISIBLE_DEVICES": visible})
    assert len(said(verdict_of(node, tensor_parallel=tp), "xpu-link")) == warnings


def test_a_link_that_is_down_is_named_only_on_our_cards(tmp_path):
    host = P800Host(tmp_path, given=[4, 5])
    host.links_down = {0: [1], 5: [3]}
    host.write_xpu_smi()
    [finding] = said(verdict_of(node_on(host)), "xpu-link")
    assert (finding.severity, finding.message) == ("warning", "an XPULink is down: link 3 of card 1 (0000:9c:00.0)")


@pytest.mark.parametrize(
    ("env", "refused"),
    [
        ({"HARNESS_CARDS": "4"}, True),
        ({"CXPU_VISIBLE_DEVICES": "4,5,6,7"}, True),
        ({"HARNESS_CARDS": "4", "XPU_VISIBLE_DEVICES": "4,5,6,7"}, False),
        ({"HARNESS_CARDS": "8"}, False),
        ({"CXPU_VISIBLE_DEVICES": "all"}, False),
    ],
)
def test_a_container_that_sees_more_cards_than_it_asked_for(env, refused, tmp_path):
    node = node_on(P800Host(tmp_path), env=env)
    for skip_probes in (False, True):
        errors = [f.code for f in verdict_of(node, skip_probes=skip_probes).findings if f.severity == "error"]
        assert errors == ["xpu-not-granted"] * refused


@pytest.mark.parametrize("sign", ["dev/xpu0", "dev/xpuctrl", "proc/kunlun/version", "sys/module/kunlun/version"])
def test_a_card_with_an_unknown_id_costs_a_message(sign, tmp_path):
    sysroot = Sysroot(tmp_path)
    sysroot.write("sys/bus/pci/devices/0000:03:00.0/vendor", "0x1d22")
    sysroot.write("sys/bus/pci/devices/0000:03:00.0/device", "0x3690")
    assert not read_cards(tmp_path, {}).expected
    sysroot.write(sign)
    [finding] = said(verdict_of(node_on_bare(read_cards(tmp_path, {}))), "xpu-missing")
    assert (finding.severity, "1d22:3690" in finding.message, "cluster.device=cpu" in finding.fix) == ("error", 1, 1)


def node_on_bare(cards):
    return Node(0, "host", [Nic("eth0", address(0))], cards=cards, store_ports=STORE_PORTS)


def test_an_unknown_id_is_used_if_xpu_smi_calls_it_a_p800(tmp_path):
    host = P800Host(tmp_path)
    for bus_id in BUS_IDS:
        host.write(f"sys/bus/pci/devices/{bus_id}/device", "0x3690")
    assert tuple(card.bus_id for card in node_on(host).cards.visible) == BUS_IDS


@pytest.mark.parametrize(("says", "sign"), [("no driver", True), ("Intel XPU System Management Interface", False)])
def test_xpu_smi_is_a_sign_unless_it_is_intels(says, sign, tmp_path):
    (tmp_path / "xpu-smi").write_text(f"#!/bin/sh\necho {says}; exit 1\n")
    (tmp_path / "xpu-smi").chmod(0o755)
    assert read_cards(tmp_path, {}, ask(tmp_path)).expected == sign


def test_an_xpu_build_of_paddle_is_a_sign(tmp_path, monkeypatch):
    (tmp_path / "paddlepaddle_xpu-3.3.0.dist-info").mkdir()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    assert read_cards(tmp_path, {}).signs == ["Paddle is an XPU build"]


@pytest.mark.waits
def test_the_topology_gets_more_time_than_the_other_queries_and_is_asked_once(tmp_path, monkeypatch):
    host = P800Host(tmp_path)
    script = (host.programs / "xpu-smi").read_text()
    (host.programs / "xpu-smi").write_text(script.replace("exec", '[ "$1" = topo ] && sleep 6\nexec'))
    first = ask(host.programs)
    assert read_cards(tmp_path, {}, first).visible[0].linked
    (host.programs / "answertopo").write_text("")
    monkeypatch.setenv("PATH", f"{host.programs}:/usr/bin:/bin")
    assert asyncio.run(xpu_smi.run_xpu_smi(first)) == first


def on_infiniband(node, named=True):
    nics = [node.nics[0], *(Nic(f"ib{number}", None, up=False) for number in range(8) if named)]
    ports = [RdmaPort(f"mlx5_bond_{n}", ethernet=False, netdev=f"ib{n}" if named else None) for n in range(8)]
    return replace(node, nics=nics, rdma=ports)


def test_infiniband_ports_are_rails_without_any_address(tmp_path):
    verdict = verdict_of(
        *(on_infiniband(node_on(P800Host(tmp_path / str(n), n), n)) for n in range(2)), rdma="required"
    )
    assert [own.rails for own in verdict.assignments] == [[f"ib{number}" for number in range(8)]] * 2
    assert {finding.severity for finding in verdict.findings} == {"info"}


def test_infiniband_without_interfaces_is_left_on(tmp_path):
    nodes = [on_infiniband(node_on(P800Host(tmp_path / str(n), n), n), named=False) for n in range(2)]
    verdict = verdict_of(*(replace(node, wishes=Wishes(preferred_rails=["ib0"])) for node in nodes))
    assert verdict.leaves_rails_to_bkcl
    assert [(f.code, "InfiniBand was not tested" in f.message) for f in verdict.findings] == [("not-checked", True)]


def test_infiniband_beside_roce_is_no_rail(tmp_path):
    node = node_on(P800Host(tmp_path))
    storage = RdmaPort("mlx5_9", ethernet=False, netdev="ib0")
    node = replace(node, nics=[*node.nics, Nic("ib0", "198.18.77.1")], rdma=[*node.rdma, storage])
    assert verdict_of(node).assignments[0].rails == list(RAILS)
