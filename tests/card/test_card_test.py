"""A dead card answers every query, so each attempt begins by running a kernel on it."""

import json
import sys

import pytest

from tests.rigs import card
from tests.rigs.commands import run_module
from tests.rigs.p800_host import NICS, P800Host
from tests.rigs.pods import Pods

pytestmark = [pytest.mark.pods, pytest.mark.paddle, pytest.mark.slow]
COMMAND = ["output_dir=run", "--", sys.executable, "-c", "import os; open(f'ran-{os.getenv(\"RANK\")}', 'w')"]
TRAINER = ["demo.yaml", "output_dir=run", "cluster.device=auto", "parallel.tp=1", "parallel.pp=1"]


def run_job(folder, arguments, *flags, **fault):
    """Node 0 has one sound card, called 0. Node 1 uses its second one, called 1, which has the fault."""
    run_module("harness", "init", "demo", cwd=folder)
    hosts = [P800Host(folder / f"host-{pod}", pod, given=[0, 3]) for pod in range(2)]
    line = [sys.executable, "-m", "harness.run", *flags, *arguments]
    env = card.environment(folder, **fault)
    with Pods(2, folder, nics=NICS) as pods:
        return pods.run_all(lambda pod: hosts[pod].wrap(line), lambda pod: env | {"XPU_VISIBLE_DEVICES": pod})


@pytest.mark.parametrize(
    "arguments", [pytest.param(COMMAND, marks=pytest.mark.extended), TRAINER], ids=["command", "trainer"]
)
@pytest.mark.parametrize(("fault", "says"), [("hanging_card", "did not finish"), ("wrong_card", "are wrong")])
def test_every_node_names_the_dead_card(arguments, fault, says, tmp_path):
    results = run_job(tmp_path, [*arguments[:1], "recovery.hang_timeout=12", *arguments[1:]], **{fault: 1})
    for node, result in enumerate(results):
        failure = json.loads((tmp_path / f"run/node-{node}/failure.json").read_text())
        assert (result.returncode, failure["code"], failure["node"]) == (4, "xpu-dead", 1), result.output
        assert failure["message"].startswith("card 1 (0000:2e:00.0) ")
        assert says in failure["message"]
        assert "restarting (" not in result.output
    assert not list(tmp_path.glob("ran-*"))


@pytest.mark.parametrize(
    ("flags", "fault", "tested"),
    [([], {}, True), (["cluster.card_test=false"], {"wrong_card": 1}, False)],
    ids=["sound cards", "turned off"],
)
def test_the_command_runs(flags, fault, tested, tmp_path):
    results = run_job(tmp_path, COMMAND, *flags, **fault)
    assert [(result.returncode, "not tested:" in result.output) for result in results] == [(0, False)] * 2
    assert len(list(tmp_path.glob("ran-*"))) == 2
    assert (tmp_path / ".card/kernels.log").exists() == tested


def test_under_a_sysroot_it_is_not_checked(tmp_path):
    line = [sys.executable, "-m", "harness.run", "--sysroot", P800Host(tmp_path / "host", given=[0]).root, *COMMAND]
    with Pods(1, tmp_path, nics=NICS) as pods:
        [result] = pods.run_all(line, card.environment(tmp_path, wrong_card=0))
    assert (result.returncode, "[not-checked] node 0: the cards were not tested" in result.output) == (0, True)
