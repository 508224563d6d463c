"""What a worker finds in its environment."""

import json
import os
import subprocess
import sys

import pytest

from harness.agent.workers.environment import XPU_DEFAULTS, node_environment
from harness.models.families import FAMILIES
from tests.rigs.commands import clean_env, run_module
from tests.rigs.hardware import p800_node
from tests.rigs.pods import Pods, address

DUMP = "import json, os; e = dict(os.environ); json.dump(e, open('{TAG}-{PADDLE_TRAINER_ID}.json'.format(**e), 'w'))"


def dumped(folder, tag="ours"):
    return [json.loads(path.read_text()) for path in sorted(folder.glob(f"{tag}-*.json"))]


def workers_of(folder, *arguments, env=None):
    result = run_module(
        "harness.run", *arguments, "env.TAG=ours", "--", sys.executable, "-c", DUMP, cwd=folder, env=env
    )
    assert result.returncode == 0, result.stdout
    return dumped(folder)


@pytest.mark.paddle
@pytest.mark.pods
def test_it_matches_the_real_launchers(tmp_path):
    (tmp_path / "dump.py").write_text(DUMP)
    with Pods(2, tmp_path) as pods:
        launch = [sys.executable, "-m", "paddle.distributed.launch", "--master", f"{address(0)}:8090", "--nnodes", 2]
        pods.run_all(lambda pod: [*launch, "--rank", pod, "--nproc_per_node", 2, "dump.py"], {"TAG": "stock"})
        ours = [sys.executable, "-m", "harness.run", "cluster.nproc_per_node=2", "--", sys.executable, "dump.py"]
        pods.run_all(ours, {"TAG": "ours"})
    assert len(dumped(tmp_path)) == 4
    for rank, (own, stock) in enumerate(zip(dumped(tmp_path), dumped(tmp_path, "stock"), strict=True)):
        names = {name for name in stock if name.startswith("PADDLE_")}
        names.remove("PADDLE_BACKUP_ENV_PATH")  # a copy of the others, read only where one of them is missing
        differing = {name for name in names if own[name] != stock[name]}
        assert differing == {
            "PADDLE_MASTER",
            "PADDLE_CURRENT_ENDPOINT",
            "PADDLE_TRAINER_ENDPOINTS",
            "PADDLE_LOG_DIR",
        }
        for env in (own, stock):
            endpoints = env["PADDLE_TRAINER_ENDPOINTS"].split(",")
            assert [endpoint.split(":")[0] for endpoint in endpoints] == [address(0)] * 2 + [address(1)] * 2
            assert endpoints.index(env["PADDLE_CURRENT_ENDPOINT"]) == rank


def test_pytorchs_names_and_no_inherited_role_or_token(tmp_path):
    inherited = {"PADDLE_TRAINING_ROLE": "PSERVER", "HARNESS_TOKEN": "s3cret-s3cret"}
    envs = workers_of(tmp_path, "--local-nodes", 2, "cluster.nproc_per_node=2", env=inherited)
    names = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "PADDLE_AUTO_CLUSTER")
    assert [[env[name] for name in names] for env in envs] == [[str(r), str(r % 2), "4", "2", "0"] for r in range(4)]
    assert len({(env["MASTER_ADDR"], env["MASTER_PORT"]) for env in envs}) == 1
    assert envs[0]["MASTER_PORT"] != envs[0]["PADDLE_MASTER"].split(":")[1]
    assert not inherited.keys() & envs[3].keys()


def test_the_operators_variables_override_the_preflights(tmp_path):
    overrides = [
        "env.BKCL_SOCKET_IFNAME=bond7",
        "env.GLOO_SOCKET_IFNAME=null",
        "env.OMP_NUM_THREADS=08",
        "env.HOME=null",
    ]
    [env] = workers_of(tmp_path, *overrides)
    assert (env["BKCL_SOCKET_IFNAME"], env["OMP_NUM_THREADS"]) == ("bond7", "08")
    assert not {"GLOO_SOCKET_IFNAME", "HOME"} & env.keys()


def test_one_worker_for_each_card_sees_them_all(tmp_path):
    envs = workers_of(tmp_path, "--sysroot", p800_node(tmp_path / "root", 0).root, env={"XPU_VISIBLE_DEVICES": "4,5,6"})
    assert [(env["XPU_VISIBLE_DEVICES"], env["FLAGS_selected_xpus"]) for env in envs] == [
        ("4,5,6", str(n)) for n in range(3)
    ]
    assert XPU_DEFAULTS.items() <= envs[0].items()
    assert "PADDLE_DISTRI_BACKEND" not in envs[0]


@pytest.mark.pods
def test_two_processes_on_four_cards_get_two_each_with_their_rails(tmp_path):
    root = p800_node(tmp_path / "root", 0).root
    command = [
        sys.executable,
        "-m",
        "harness.run",
        "--sysroot",
        root,
        "cluster.nproc_per_node=2",
        "--",
        sys.executable,
        "-c",
        DUMP,
    ]
    with Pods(1, tmp_path) as pods:
        pods.run_all(command, {"XPU_VISIBLE_DEVICES": "2,3,4,5", "TAG": "ours"})
    names = ("XPU_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES", "FLAGS_selected_xpus", "BKCL_RDMA_NICS")
    assert [[env[name] for name in names] for env in dumped(tmp_path)] == [
        ["2,3", "2,3", "0,1", "xgbe3,xgbe3"],
        ["4,5", "4,5", "0,1", "xgbe4,xgbe4"],
    ]


def test_an_uneven_split_is_refused_with_the_counts_that_work(tmp_path):
    root = p800_node(tmp_path / "root", 0).root
    result = run_module("harness.run", "--sysroot", root, "cluster.nproc_per_node=3", "--", "true", cwd=tmp_path)
    assert (result.returncode, "use one of 1, 2, 4, 8" in result.stdout) == (2, True)


@pytest.mark.pods
def test_local_nodes_share_the_cards_out_and_do_not_use_loopback(tmp_path):
    flags = ["--sysroot", p800_node(tmp_path / "root", 0, cards=4).root, "--local-nodes", 2]
    with Pods(1, tmp_path) as pods:
        pods.run_all([sys.executable, "-m", "harness.run", *flags, "--", sys.executable, "-c", DUMP], {"TAG": "ours"})
    assert [env["XPU_VISIBLE_DEVICES"] for env in dumped(tmp_path)] == ["0,1", "0,1", "2,3", "2,3"]
    assert {env["BKCL_SOCKET_IFNAME"] for env in dumped(tmp_path)} == {"eth0"}


def test_the_vendors_settings_are_defaults_and_only_on_xpu():
    env = node_environment({"BKCL_TREE_THRESHOLD": "1"}, {}, "xpu", "ernie4_5")
    assert env.items() >= (XPU_DEFAULTS | FAMILIES["ernie4_5"].xpu_variables | {"BKCL_TREE_THRESHOLD": "1"}).items()
    assert not node_environment({}, {}, "cpu", "ernie4_5").keys() & XPU_DEFAULTS.keys()


def test_ernie_45_gets_the_vendors_mode_for_matrix_products():
    """As paddleformers' own command line sets them, in cli/cli.py."""
    mode = {"XPU_PADDLE_FC_LOCAL_INT16": "1", "XPU_AUTO_BF16_TF32": "1", "XPU_AUTO_BF16_TF32_RADIO": "10"}
    assert node_environment({}, {}, "xpu", "ernie4_5").items() >= mode.items()
    assert not node_environment({}, {}, "xpu", "").keys() & mode.keys()


def test_secrets_reach_the_worker_but_no_file_and_no_console(tmp_path):
    script = "import os; print(os.environ['HF_TOKEN'], os.environ['MY_API_KEY'], os.environ['https_proxy']); 1 / 0"
    env = {"HF_TOKEN": "hf_inherited1", "https_proxy": "http://me:inherited2@127.0.0.1:9"}
    command = ["env.MY_API_KEY=from-recipe", "--", sys.executable, "-c", script, "--password", "on-the-line"]
    result = run_module("harness.run", *command, cwd=tmp_path, env=env)
    assert "*** *** http://***@127.0.0.1:9" in result.stdout
    everything = result.stdout + "".join(path.read_text() for path in tmp_path.rglob("*") if path.is_file())
    assert not [secret for secret in ("inherited1", "inherited2", "from-recipe", "on-the-line") if secret in everything]


def test_the_users_own_sitecustomize_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("import os; os.environ['CUSTOMISED'] = 'yes'")
    assert workers_of(tmp_path, f"env.PYTHONPATH={tmp_path}")[0]["CUSTOMISED"] == "yes"


@pytest.mark.paddle
@pytest.mark.parametrize("setup", ["pass", "paddle.disable_signal_handler()"])
def test_a_segfault_under_paddle_shows_the_python_stack(setup, tmp_path):
    script = f"import ctypes, paddle\n{setup}\ndef bad_kernel():\n    ctypes.string_at(0)\nbad_kernel()"
    (tmp_path / "job.py").write_text(script)
    result = run_module("harness.run", "--", sys.executable, "job.py", cwd=tmp_path)
    failure = json.loads((tmp_path / "runs/job/node-0/failure.json").read_text())
    assert (result.returncode, failure["signal"]) == (4, "SIGSEGV")
    assert any("in bad_kernel" in line for line in failure["log"])


def test_a_closed_console_does_not_end_the_job(tmp_path):
    script = "[print(n) for n in range(100_000)]; open('finished', 'w')"
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-m", "harness.run", "--", sys.executable, "-c", script]
    assert subprocess.run(command, cwd=tmp_path, env=clean_env(), stdout=writer, timeout=120).returncode == 0
    os.close(writer)
    assert (tmp_path / "finished").exists()
    assert (tmp_path / "runs/job/node-0/worker-0.log").read_text().split() == list(map(str, range(100_000)))
