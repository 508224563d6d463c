"""Cards, rails and hosts: real pods, each with a sysfs tree for its absent hardware."""

import json
import sys
from dataclasses import replace

import pytest

from netprobe.decide.card_findings import card_findings
from netprobe.decide.cluster import Inventories
from netprobe.decide.host_findings import host_findings, version_drift
from netprobe.decide.plan import plan_rdma_tests
from netprobe.decide.rail_matching import match_rails
from netprobe.records.inventory import Card, Cards, Host, Nic, Node, RdmaPort
from netprobe.records.settings import Settings
from tests.preflight.simulation import decide
from tests.rigs.commands import ROOT
from tests.rigs.hardware import RAILS, Sysroot, p800_node
from tests.rigs.pods import Pods, address

TYPICAL = "xgbe2,xgbe2,xgbe3,xgbe3,xgbe4,xgbe4,xgbe5,xgbe5"
WITHOUT_XGBE3 = "xgbe2,xgbe2,xgbe2,xgbe2,xgbe4,xgbe4,xgbe5,xgbe5"
PORT = "sys/class/infiniband/mlx5_2/ports/1"


@pytest.fixture
def pods(tmp_path):
    with Pods(2, tmp_path) as made:
        made.roots = [p800_node(tmp_path / f"root-{pod}", pod) for pod in range(2)]
        yield made


def probe(pods, *flags, env=None, exit_code=0):
    def command(pod):
        line = [sys.executable, "-m", "netprobe", "--json", "--sysroot", pods.roots[pod].root, *flags]
        return ["sh", "-c", f'exec "$@" > report-{pod}.json', "sh", *line]

    results = pods.run_all(command, env)
    assert [result.returncode for result in results] == [exit_code] * 2, results[0].output
    report, other = (json.loads((pods.folder / f"report-{pod}.json").read_text()) for pod in range(2))
    assert report == other
    troubles = [(f["code"], f["severity"], f["nodes"]) for f in report["findings"] if f["severity"] != "info"]
    return [node["env"] for node in report["nodes"]], troubles, report


@pytest.mark.pods
class TestInPods:
    def test_a_typical_node(self, pods):
        envs, troubles, report = probe(pods)
        assert troubles == []
        assert {name: value for name, value in envs[1].items() if name.startswith(("BKCL", "XCCL", "XPU", "CUDA"))} == {
            "BKCL_SOCKET_IFNAME": "eth0",
            "BKCL_RDMA_NICS": TYPICAL,
            "BKCL_FORCE_RDMA_NICS_ORDER": TYPICAL,
            "BKCL_USE_RDMA": "1",
            "BKCL_ENABLE_XDR": "1",
            "BKCL_GID_INDEX": "3",
            "XPU_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
            "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
        }
        assert all(node["reasons"].keys() == node["env"].keys() for node in report["nodes"])
        assert any(f["code"] == "not-checked" and "RDMA data path" in f["message"] for f in report["findings"])

    def test_cards_are_reordered_where_the_rails_sit_elsewhere(self, pods):
        pods.roots[1] = p800_node(pods.folder / "other", 1, switches=(3, 1, 0, 2))
        envs, _, _ = probe(pods)
        assert [env["BKCL_RDMA_NICS"] for env in envs] == [TYPICAL] * 2
        assert envs[1]["XPU_VISIBLE_DEVICES"] == "6,7,2,3,0,1,4,5"

    def test_an_order_of_cards_in_the_recipe_stands_and_the_rails_follow_it(self, pods):
        pods.roots[1] = p800_node(pods.folder / "other", 1, switches=(1, 0, 2, 3))
        line = [sys.executable, "-m", "harness.run", "--preflight-only", "env.XPU_VISIBLE_DEVICES=0,2"]
        pods.run_all(lambda pod: [*line, "--sysroot", pods.roots[pod].root])
        env = json.loads((pods.folder / "runs/job/node-0/preflight.json").read_text())["nodes"][1]["env"]
        assert (env["XPU_VISIBLE_DEVICES"], env["CUDA_VISIBLE_DEVICES"], env["BKCL_RDMA_NICS"]) == (
            "0,2",
            "0,2",
            "xgbe3,xgbe2",
        )

    def test_a_rail_is_known_by_its_subnet_not_its_name(self, pods):
        for nic, network in (("xgbe2", 2), ("xgbe3", 1)):  # the same cables under swapped names
            pods.ip(1, f"link set {nic} down", f"link set {nic} name swap{network}")
        pods.ip(1, "link set swap2 name xgbe3 up", "link set swap1 name xgbe2 up")
        pods.settle()
        pods.roots[1] = Sysroot(pods.folder / "other").add_cards()
        for switch, (rail, network) in enumerate(zip(RAILS, (2, 1, 3, 4), strict=True)):
            pods.roots[1].add_roce(f"mlx5_{switch}", rail, address(1, network), switch)
        envs, troubles, _ = probe(pods)
        assert envs[1]["BKCL_RDMA_NICS"] == "xgbe3,xgbe3,xgbe2,xgbe2,xgbe4,xgbe4,xgbe5,xgbe5"
        assert envs[1]["XPU_VISIBLE_DEVICES"] == "2,3,0,1,4,5,6,7"
        assert troubles == [("rdma-rails-differ", "warning", [0, 1])]

    @pytest.mark.parametrize(
        ("code", "spoil"),
        [
            ("rdma-port-down", lambda root: root.write(f"{PORT}/state", "1: DOWN")),
            ("rdma-no-gid", lambda root: root.remove(f"{PORT}/gids/3")),
            ("rdma-no-device", lambda root: root.remove("dev/infiniband/uverbs2")),
            ("rdma-no-device", lambda root: root.remove("sys/class/infiniband/mlx5_2")),
        ],
    )
    def test_a_dead_rail_is_left_out_on_all_nodes_or_stops_the_job(self, pods, code, spoil):
        spoil(pods.roots[1])
        envs, troubles, _ = probe(pods)
        assert troubles == [(code, "warning", [1])]
        assert [env["BKCL_RDMA_NICS"] for env in envs] == [WITHOUT_XGBE3] * 2
        assert probe(pods, "--rdma", "required", exit_code=3)[1] == [(code, "error", [1])]

    def test_a_rail_that_carries_nothing_is_left_out(self, pods):
        pods.firewall(1, 'iifname "xgbe3" reject')
        envs, troubles, _ = probe(pods)
        assert ("rdma-unreachable", "warning", [0, 1]) in troubles
        assert envs[0]["BKCL_RDMA_NICS"] == WITHOUT_XGBE3

    def test_sockets_fall_back_to_a_rail_with_a_warning(self, pods):
        pods.firewall(1, 'iifname "eth0" tcp flags syn / syn,ack reject')
        envs, _, report = probe(pods)
        assert (envs[0]["BKCL_SOCKET_IFNAME"], envs[0]["BKCL_RDMA_NICS"]) == ("xgbe2", TYPICAL)
        assert "uses the rail xgbe2" in report["findings"][0]["message"]

    def test_without_cards_each_rail_is_listed_once_and_management_is_none(self, pods):
        pods.roots = [p800_node(pods.folder / f"bare-{pod}", pod, cards=0) for pod in range(2)]
        assert probe(pods)[0][0]["BKCL_RDMA_NICS"] == "xgbe2,xgbe3,xgbe4,xgbe5"

    def test_visible_cards_get_their_own_nearest_rails(self, pods):
        envs, _, _ = probe(pods, env={"XPU_VISIBLE_DEVICES": "4,5,7"})
        assert (envs[0]["XPU_VISIBLE_DEVICES"], envs[0]["BKCL_RDMA_NICS"]) == ("4,5,7", "xgbe4,xgbe4,xgbe5")

    def test_rails_that_disagree_on_the_gid_index_export_none(self, pods):
        pods.roots[0].remove(f"{PORT}/gids/3")
        pods.roots[0].add_gids("mlx5_2", "xgbe3", address(0, 2), 7)
        envs, troubles, _ = probe(pods, env={"BKCL_GID_INDEX": "3"})
        assert [env.get("BKCL_GID_INDEX") for env in envs] == [None, "3"]
        assert troubles == [("rdma-rails-differ", "warning", [0])]

    def test_an_inherited_list_is_a_preference_and_a_given_one_is_a_pin(self, pods):
        assert set(probe(pods, env={"BKCL_RDMA_NICS": "xgbe2,xgbe5"})[0][0]["BKCL_RDMA_NICS"].split(",")) == {
            "xgbe2",
            "xgbe5",
        }
        envs, troubles, _ = probe(pods, env={"BKCL_RDMA_NICS": "eth1,eth2"})
        assert (envs[0]["BKCL_RDMA_NICS"], troubles) == (TYPICAL, [("rdma-no-device", "warning", [0, 1])])
        backwards = ",".join(reversed(TYPICAL.split(",")))
        assert probe(pods, "--rdma-nics", backwards)[0][1]["BKCL_RDMA_NICS"] == backwards
        assert probe(pods, "--rdma-nics", "xgbe2,eth9", exit_code=3)[1] == [("rdma-no-device", "error", [0, 1])]

    def test_rdma_off_exports_no_rail(self, pods):
        envs, troubles, _ = probe(pods, "--rdma", "off", env={"BKCL_RDMA_NICS": "xgbe2"})
        assert ("BKCL_RDMA_NICS" in envs[0], envs[0]["BKCL_USE_RDMA"], troubles) == (False, "0", [])

    def test_a_plain_veth_pod_sees_devices_but_has_no_gid(self, pods):
        pods.roots = [
            Sysroot(pods.folder / f"veth-{n}").add_cards().add_roce("mlx5_0", "ens1", "198.19.9.9") for n in range(2)
        ]
        assert probe(pods)[1] == [("rdma-no-gid", "warning", [0, 1])]

    def test_rails_on_one_subnet_need_their_arp_settings(self, pods):
        for pod in range(2):
            pods.roots[pod] = Sysroot(pods.folder / f"flat-{pod}").add_cards(4)
            for switch, rail in enumerate(RAILS[:2]):
                own = f"198.18.1.{10 * switch + pod + 1}"
                pods.ip(pod, f"addr flush dev {rail}", f"addr add {own}/24 dev {rail}")
                pods.roots[pod].add_roce(f"mlx5_{switch}", rail, own, switch)
            pods.sysctl(pod, "net.ipv4.conf.all.rp_filter=2")
        assert ("rdma-arp", "warning", [0, 1]) in probe(pods)[1]
        for pod in range(2):
            pods.sysctl(pod, "net.ipv4.conf.all.arp_ignore=2", "net.ipv4.conf.all.arp_announce=1")
        assert "rdma-arp" not in [code for code, _, _ in probe(pods)[1]]

    def test_host_faults_are_each_found_on_their_node(self, pods):
        root = pods.roots[1]
        root.write("proc/self/limits", "Max open files 1024 1024 files\nMax locked memory 65536 65536 bytes")
        root.write("proc/kunlun/version", "5.0.19.1")
        root.write(f"{PORT}/rate", "25 Gb/sec (1X EDR)")
        for small in ("dev/shm", "out"):
            (root.root / small).mkdir()
        (root.root / "sitecustomize.py").write_text("import time; now = time.time; time.time = lambda: now() + 90")
        small_disks = f'for d in dev/shm out; do mount -t tmpfs -o size=64m small {root.root}/$d; done; exec "$@"'
        line = [sys.executable, "-m", "netprobe", "--output-dir", root.root / "out", "--sysroot"]
        agents = [
            pods.start(0, [*line, pods.roots[0].root]),
            pods.start(1, ["sh", "-c", small_disks, "sh", *line, root.root], {"PYTHONPATH": f"{ROOT}:{root.root}"}),
        ]
        codes = [
            "memlock-low",
            "nofile-low",
            "shm-small",
            "clock-skew",
            "rdma-slow",
            "storage-low",
            "storage-not-shared",
        ]
        for agent in agents:
            assert agent.wait().returncode == 0
            assert all(f"warning [{code}] node 1:" in agent.output for code in codes), agent.output
            assert "warning [version-drift]" in agent.output

    def test_a_missing_card_or_another_paddle_stops_every_node(self, pods):
        pods.roots[1].remove("dev/xpu5")
        assert probe(pods, exit_code=3)[1] == [("xpu-missing", "error", [1])]
        (pods.folder / "site/paddlepaddle_xpu-3.1.0.dist-info").mkdir(parents=True)
        paths = lambda pod: {"PYTHONPATH": f"{ROOT}:{pods.folder / 'site'}"} if pod else {}  # noqa: E731
        assert probe(pods, env=paths, exit_code=3)[1] == [("version-drift", "error", [0, 1])]


def node_with_rails(rank, **addresses):
    nics = [Nic("eth0", f"198.18.0.{rank + 1}"), *(Nic(name, ipv4, 30) for name, ipv4 in addresses.items())]
    return Node(rank, "host", nics, rdma=[RdmaPort(f"d{name}", netdev=name, gid_index=3) for name in addresses])


@pytest.mark.parametrize(
    ("first", "second", "rails"),
    [
        (
            {"a": "198.18.64.1", "b": "198.18.128.1"},
            {"a": "198.18.129.1", "b": "198.18.65.1"},
            [["a", "b"], ["b", "a"]],
        ),
        (
            {"a": "198.18.64.1", "b": "198.18.65.1"},
            {"b": "198.18.129.1", "a": "198.18.128.1"},
            [["a", "a"], ["b", "b"]],
        ),
        (
            {"a": "198.18.64.1", "b": "198.18.65.1"},
            {"c": "198.18.128.1", "d": "198.18.129.1"},
            [["a", "c"], ["b", "d"]],
        ),
        (
            {"a": "198.18.64.1", "b": "198.18.128.1", "disks": "198.18.200.1"},
            {"a": "198.18.129.1", "b": "198.18.65.1", "disks": "198.18.200.2"},
            [["a", "b"], ["b", "a"], ["disks", "disks"]],
        ),
    ],
    ids=["a prefix for each rail", "a prefix for each node", "and other names", "beside a NIC on a common subnet"],
)
def test_routed_rails_are_matched(first, second, rails):
    cluster = Inventories([node_with_rails(0, **first), node_with_rails(1, **second)])
    assert [list(rail.nics.values()) for rail in match_rails(cluster)] == rails


def test_busy_and_faulty_cards_are_errors_and_healthy_ones_are_not():
    healthy = Node(0, "host", [], cards=Cards([Card(0, "a", used_mib=2, uncorrected_errors=0)], 1))
    faulty = replace(healthy, rank=1, cards=Cards([Card(0, "a", used_mib=90440, uncorrected_errors=1)], 1))
    found = [(f.code, f.severity, f.nodes) for f in card_findings([healthy, faulty], Settings())]
    assert found == [("xpu-busy", "error", [1]), ("xpu-ecc", "error", [1])]
    assert list(version_drift([healthy, faulty])) == []


def test_memlock_matters_only_with_rdma():
    node = Node(0, "host", [], host=Host(memlock_bytes=65536))
    assert list(host_findings(node, uses_rdma=False, required=False)) == []
    assert [finding.severity for finding in host_findings(node, uses_rdma=True, required=True)] == ["error"]


def test_rails_are_tested_and_blamed_by_real_ranks():
    ranks = [0, 4, 2]
    nodes = [node_with_rails(rank, a=f"198.19.{rank}.1", b=f"198.19.{128 + rank}.1") for rank in ranks]
    nodes = [
        replace(node, ephemeral_ports=[4000], wishes=replace(node.wishes, pinned_rails=["a", "b"])) for node in nodes
    ]
    verdict = decide(nodes, lambda source, node, nic, port: "timeout" if (node, nic) == (4, "b") else "ok")
    assert [finding.nodes for finding in verdict.findings if finding.code == "rdma-unreachable"] == [[4]]
    assert [verdict.assignment(rank).rails for rank in ranks] == [["a"]] * 3
    cluster = Inventories(nodes)
    plans = plan_rdma_tests(cluster, match_rails(cluster), [node.nics[0].address for node in nodes], [[1, 2]] * 3)
    assert [plan.tasks[0].next_node.node for plan in plans] == [4, 2, 0]
