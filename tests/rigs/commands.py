"""Running the product's commands as a user does."""

import json
import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).parents[2]
PADDLENLP_PYTHON = ROOT / ".venv-paddlenlp/bin/python"
REFERENCE_PYTHON = ROOT / ".venv-reference/bin/python"
_INHERITED = ("PATH", "HOME", "LANG", "TMPDIR", "OPENBLAS_", "HF_", "SSL_", "REQUESTS_CA", "PIP_")


def clean_env(**variables):
    """No platform's or proxy's variables leak in from the machine that runs the tests."""
    env = {name: value for name, value in os.environ.items() if name.startswith(_INHERITED)}
    return {**env, "PYTHONPATH": str(ROOT), **{name: str(value) for name, value in variables.items()}}


def run_module(module, *arguments, cwd, env=None, python=sys.executable, timeout=600):
    """`python -m MODULE ...`, with both output streams in `.stdout`."""
    return subprocess.run(
        [str(python), "-m", module, *map(str, arguments)],
        cwd=cwd,
        env=clean_env(**(env or {})),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


def read_json_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


def free_port():
    """Below the ephemeral range, so that no outgoing connection takes it before the test does."""
    for port in random.SystemRandom().sample(range(10000, 30000), 100):
        with socket.socket() as probe:
            try:
                probe.bind(("0.0.0.0", port))
            except OSError:
                continue
            return port
    raise AssertionError("no free port")
