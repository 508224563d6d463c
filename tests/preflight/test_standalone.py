"""`python -m netprobe`, as an operator uses it."""

import json
import subprocess
import sys

import pytest

from netprobe.exports import Export
from netprobe.render import render_exports
from tests.rigs.commands import ROOT, clean_env, run_module
from tests.rigs.faults import hostname_resolves_to
from tests.rigs.hardware import p800_node
from tests.rigs.pods import Pods

NETPROBE = [sys.executable, "-m", "netprobe"]


@pytest.mark.pods
def test_one_node_reports_its_inventory(tmp_path):
    with Pods(1, tmp_path) as pods:
        [result] = pods.run_all([*NETPROBE, "--sysroot", p800_node(tmp_path / "root", 0).root])
    assert result.returncode == 0
    rows = [line.split() for line in result.output.splitlines()]
    assert ["mlx5_2/1", "xgbe3", "ACTIVE", "200", "Gb/s", "3"] in rows
    assert ["7", "7", "0000:84:00.0", "xgbe5", "not", "checked"] in rows
    assert "one node, so no path to test" in result.output


@pytest.mark.pods
def test_exports_and_commands_get_the_environment_and_keep_the_proxy(tmp_path):
    show = 'echo "seen $BKCL_SOCKET_IFNAME $https_proxy $no_proxy"; exit 7'
    with Pods(2, tmp_path) as pods:
        commands = [
            ["sh", "-c", f'eval "$("$@" --export)"; {show}', "sh", *NETPROBE],
            [*NETPROBE, "--", "sh", "-c", show],
        ]
        results = pods.run_all(commands.__getitem__, {"https_proxy": "http://127.0.0.1:9", "no_proxy": ".corp"})
    for result in results:
        assert result.returncode == 7
        assert "seen eth0 http://127.0.0.1:9 .corp,127.0.0.1,198.18.0.1,198.18.0.2" in result.output


@pytest.mark.pods
@pytest.mark.paddle
@pytest.mark.slow
def test_a_stock_launcher_line_works_where_it_would_hang(tmp_path):
    def command(pod):
        launch = ["-m", "paddle.distributed.launch", "--master", "pod-0:8090", "--nnodes", 2, "--rank", pod]
        return [
            *NETPROBE,
            "--",
            sys.executable,
            *launch,
            "--log_dir",
            f"log-{pod}",
            ROOT / "tests/scripts/fleet_job.py",
        ]

    with Pods(2, tmp_path) as pods:
        hostname_resolves_to("127.0.1.1")(pods)
        pods.sidecar(0)
        unset = dict.fromkeys(pods.place(0))
        results = pods.run_all(command, unset | {"HTTP_PROXY": "http://127.0.0.1:9"}, timeout=120)
    for rank, result in enumerate(results):
        assert result.returncode == 0, result.output
        assert f"collective: rank {rank} sum 3 " in (tmp_path / f"log-{rank}/workerlog.0").read_text()
        assert "only `python -m harness.run -- COMMAND` brings the store relay" in result.output


def test_values_stay_text_in_shell_exports():
    value = "a'; touch owned; echo \"$(id)\n`id`"
    script = (
        render_exports({"A": Export(value, "why\ntouch owned"), "B": Export(None, "gone")}) + '\nprintf %s "$A${B-}"'
    )
    assert subprocess.run(["sh", "-c", script], env={"B": "b"}, capture_output=True, text=True).stdout == value


def test_a_failed_join_still_prints_the_report():
    env = clean_env(NNODES=2, NODE_RANK=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=1)
    result = subprocess.run([*NETPROBE, "--json", "--join-timeout", "0.2"], env=env, capture_output=True, timeout=60)
    report = json.loads(result.stdout)
    assert (result.returncode, report["version"], report["ok"]) == (75, 1, False)
    assert report["findings"][0]["code"] == "master-unreachable"


def test_eval_of_the_exports_fails_when_the_preflight_does():
    env = clean_env(NNODES=2, NODE_RANK=1, MASTER_ADDR="127.0.0.1", MASTER_PORT=1)
    line = ["sh", "-c", 'eval "$("$@")"', "sh", *NETPROBE, "--export", "--join-timeout", "0.2"]
    assert subprocess.run(line, env=env, capture_output=True, timeout=60).returncode == 75


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["--jsno"], "did you mean --json?"),
        (["--join-timeout", "nan"], "seconds above 0"),
        (["--sysroot", "absent"], "absent is not a folder"),
        (["--ignore", "tcp-bloked"], "did you mean tcp-blocked?"),
        (["--", "no-such-program"], "no such program"),
    ],
)
def test_bad_usage_is_exit_2(arguments, says, tmp_path):
    result = run_module("netprobe", *arguments, cwd=tmp_path)
    assert (result.returncode, says in result.stdout, "Traceback" in result.stdout) == (2, True, False)
