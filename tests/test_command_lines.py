"""The commands in a newcomer's hands: asking for help, an early Ctrl-C, a reader that leaves."""

import os
import re
import subprocess
import sys

import pytest

from harness import examples
from tests.rigs.commands import clean_env, run_module

CTRL_C_AT_AN_IMPORT = """
import runpy, signal, sys
module = sys.argv.pop(1)
sys.addaudithook(lambda event, args: event == "import" and args[0] == "psutil" and signal.raise_signal(signal.SIGINT))
runpy.run_module(module, run_name="__main__")
"""


@pytest.mark.parametrize("module", ["harness", "harness.run", "netprobe"])
def test_help_and_version(module, tmp_path):
    assert run_module(module, "--help", cwd=tmp_path).stdout.startswith(f"usage: python -m {module} ")
    assert re.fullmatch(r"fleet-harness [0-9.]+\n", run_module(module, "--version", cwd=tmp_path).stdout)


@pytest.mark.parametrize(
    "words", [["netprobe"], ["harness.run", "--", "true"], ["harness", "k8s", "x.yaml"]], ids=" ".join
)
def test_ctrl_c_while_it_is_still_importing_is_silent(words, tmp_path):
    command = [sys.executable, "-c", CTRL_C_AT_AN_IMPORT, *words]
    result = subprocess.run(command, cwd=tmp_path, env=clean_env(), capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr) == (130, "")


@pytest.mark.parametrize(
    ("line", "exit_code"),
    [
        ("netprobe --device xpu --sysroot .", 3),
        ("netprobe --json --device xpu --sysroot .", 3),
        ("netprobe --sysroot . -- false", 1),
        ("harness.run demo.yaml --dry-run", 0),
        ("harness.run ernie45-0.3b-sft.yaml --dry-run cluster.device=xpu data.train=broken.jsonl", 2),
        ("harness.run absent.yaml", 2),
        ("harness.run -- false", 4),
        ("harness k8s ernie45-0.3b-sft.yaml --image trainer:1 kubernetes.volumes.output.claim=runs", 0),
    ],
)
@pytest.mark.waits
def test_a_closed_pipe_leaves_the_exit_code_as_it_is(line, exit_code, tmp_path):
    for name in re.findall(r"(demo|ernie\S+)\.yaml", line):
        examples.init(name, tmp_path)
    (tmp_path / "broken.jsonl").write_text("{")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as pipe:
        command = [sys.executable, "-m", *line.split()]
        result = subprocess.run(command, cwd=tmp_path, env=clean_env(), stdout=pipe, stderr=pipe, timeout=120)
    assert result.returncode == exit_code
