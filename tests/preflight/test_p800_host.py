"""The product's commands in pods that look like a real P800 host."""

import json
import sys

import pytest
import yaml

from tests.rigs.commands import run_module
from tests.rigs.p800_host import NICS, RAILS, P800Host
from tests.rigs.pods import Pods

pytestmark = pytest.mark.pods
NETPROBE = [sys.executable, "-m", "netprobe"]
HARNESS = [sys.executable, "-m", "harness.run"]


@pytest.fixture
def pod(tmp_path):
    with Pods(1, tmp_path, nics=NICS) as made:
        yield made


def reports_of(pods, hosts, *flags, env=None):
    def command(pod):
        return hosts[pod].wrap(["sh", "-c", f'exec "$@" > report-{pod}.json', "sh", *NETPROBE, "--json", *flags])

    pods.run_all(command, env)
    return json.loads((pods.folder / "report-0.json").read_text())


def troubles(report):
    return [(f["code"], f["severity"]) for f in report["findings"] if f["severity"] != "info"]


def test_healthy_hosts_of_a_kubernetes_cluster_raise_no_warning(tmp_path):
    with Pods(2, tmp_path, nics=NICS) as pods:
        for pod in range(2):
            for name, address in (("kube-ipvs0", "198.19.0.1/32"), ("nodelocaldns", "169.254.20.10/32")):
                pods.ip(pod, f"link add {name} type veth peer name veth-{name[:4]}", f"addr add {address} dev {name}")
        report = reports_of(pods, [P800Host(tmp_path / f"host-{pod}", pod) for pod in range(2)])
    assert [found for found in troubles(report) if found[0] not in ("memlock-low", "shm-small")] == []
    assert [node["env"]["BKCL_RDMA_NICS"] for node in report["nodes"]] == [",".join(RAILS)] * 2


def test_a_recording_replays_to_the_same_cards_and_rails_on_another_machine(pod, tmp_path):
    host = P800Host(tmp_path / "host", given=[0, 1, 3, 6], driver_files=True)
    live = reports_of(pod, [host], "--record", "saved", env={"CUDA_DEVICE_ORDER": "OAM_ID"})["nodes"][0]
    assert live["rails"] == ["bond3", "bond0", "bond1", "bond6"]
    (tmp_path / "saved").rename(tmp_path / "moved")
    host.remove("sys")
    replay = run_module("netprobe", "--sysroot", "moved", "--json", cwd=tmp_path)
    replayed = json.JSONDecoder().raw_decode(replay.stdout)[0]["nodes"][0]
    assert [replayed[key] for key in ("cards", "rails", "rdma")] == [live[key] for key in ("cards", "rails", "rdma")]
    saved = "".join(path.read_text() for path in (tmp_path / "moved").rglob("*") if path.is_file())
    assert ("SERIAL" in saved, "5eed" in saved) == (False, False)

    again = run_module("netprobe", "--sysroot", "moved", "--record", "moved", cwd=tmp_path)
    assert (again.returncode, "is not empty" in again.stdout) == (2, True)
    (tmp_path / "moved/recording.json").write_text("{")
    damaged = run_module("netprobe", "--sysroot", "moved", cwd=tmp_path)
    assert (damaged.returncode, "recording.json cannot be read" in damaged.stdout) == (2, True)


def test_only_loopback_is_named_and_never_exported(pod, tmp_path):
    host = P800Host(tmp_path / "host", given=[0, 1])
    report = reports_of(pod, [host], env={"BKCL_SOCKET_IFNAME": "lo"})
    assert report["nodes"][0]["env"]["BKCL_SOCKET_IFNAME"] == "eth0"
    pod.ip(0, *(f"link del {nic}" for nic in NICS))
    report = reports_of(pod, [host])
    assert "BKCL_SOCKET_IFNAME" not in report["nodes"][0]["env"]
    assert (report["ok"], "XCCL needs a NIC" in report["findings"][0]["message"]) == (False, True)


def test_the_variable_with_which_cards_hang(pod, tmp_path):
    report = reports_of(pod, [P800Host(tmp_path / "host")], env={"XPU_EVENT_KL3_ENABLE": "1"})
    assert ("xpu-variable", "warning") in troubles(report)


def test_infiniband_is_not_turned_off(pod, tmp_path):
    host = P800Host(tmp_path / "host")
    for rail in range(8):
        host.write(f"sys/class/infiniband/mlx5_bond_{rail}/ports/1/link_layer", "InfiniBand")
        host.remove(f"sys/class/infiniband/mlx5_bond_{rail}/ports/1/gids")
    env = reports_of(pod, [host])["nodes"][0]["env"]
    assert (env["BKCL_USE_RDMA"], "BKCL_RDMA_NICS" in env) == ("1", False)
    for rail, name in enumerate(RAILS):
        host.write(f"sys/class/infiniband/mlx5_bond_{rail}/device/net/{name}/dev_port", 0)
        pod.ip(0, f"addr flush dev {name}")
    env = reports_of(pod, [host])["nodes"][0]["env"]
    assert (env["BKCL_USE_RDMA"], env["BKCL_RDMA_NICS"], "BKCL_GID_INDEX" in env) == ("1", ",".join(RAILS), False)


def test_cards_that_are_not_recognised_never_mean_a_run_on_the_cpu(pod, tmp_path):
    host = P800Host(tmp_path / "host", smi=None)
    host.remove("sys/bus/pci")
    [result] = pod.run_all(host.wrap([*HARNESS, "--", "touch", "ran"]))
    assert (result.returncode, "[xpu-missing]" in result.output, (tmp_path / "ran").exists()) == (3, True, False)
    [result] = pod.run_all(host.wrap([*HARNESS, "cluster.device=cpu", "--", "touch", "ran"]))
    assert (result.returncode, (tmp_path / "ran").exists()) == (0, True)


def test_a_privileged_pod_of_our_manifest_does_not_take_all_cards(pod, tmp_path):
    recipe = {"command": ["sh", "-c", "touch ran-$RANK"], "kubernetes": {"privileged": True, "cards": 4}}
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(recipe))
    printed = run_module("harness", "k8s", "job.yaml", "--image", "image", cwd=tmp_path).stdout
    text = "\n".join(line for line in printed.splitlines() if not line.startswith("warning: "))
    [container] = list(yaml.safe_load_all(text))[-1]["spec"]["template"]["spec"]["containers"]
    env = {each["name"]: each["value"] for each in container["env"] if each["name"] == "HARNESS_CARDS"}
    command = P800Host(tmp_path / "host").wrap([*HARNESS, "job.yaml"])
    for extra in ([], ["--local-nodes", "2"]):
        [result] = pod.run_all([*command, *extra], env)
        assert (result.returncode, "asked for 4 cards and sees 8" in result.output) == (3, True), result.output
    assert not list(tmp_path.glob("ran-*"))
    [result] = pod.run_all(command, env | {"XPU_VISIBLE_DEVICES": "4,5,6,7"})
    assert (result.returncode, len(list(tmp_path.glob("ran-*")))) == (0, 4)
    assert "the cards were not tested: the test needs an XPU build" in result.output


def test_the_cards_health_is_read_again_before_a_restart(pod, tmp_path):
    host = P800Host(tmp_path / "host", given=[1])
    spoil = f"sed -i 's/Uncorrectable *: 0/Uncorrectable : 2/' {host.programs}/answer-q; exit 1"
    [result] = pod.run_all(host.wrap([*HARNESS, "recovery.max_restarts=1", "--", "sh", "-c", spoil]))
    assert result.returncode == 3
    assert "[xpu-ecc] node 0: uncorrected memory errors on card 0 (0000:16:00.0)" in result.output
