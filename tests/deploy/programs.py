"""The outside programs that these tests run, and a small job for them."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.rigs.commands import ROOT, clean_env, read_json_lines, run_module

SEARCH_PATH = os.pathsep.join([str(ROOT / ".venv-tools/bin"), os.environ["PATH"], "/usr/sbin"])
TWO_WORKERS = ("parallel.tp=1", "parallel.pp=2", "train.sample_prompts=[]")


def program(name):
    return shutil.which(name, path=SEARCH_PATH) or pytest.skip(f"{name} is missing; .ci/install-deploy installs it")


def check(*command, timeout=900, **options):
    """Its standard output."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=timeout, **options)
    assert done.returncode == 0, f"{command}\n{done.stdout[-4000:]}\n{done.stderr[-4000:]}"
    return done.stdout


def generate(*arguments, cwd):
    """`python -m harness ...`, with the two streams apart."""
    command = [sys.executable, "-m", "harness", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=clean_env(), capture_output=True, text=True, timeout=120)


def write_demo(folder):
    done = run_module("harness", "init", cwd=folder)
    assert done.returncode == 0, done.stdout


def losses(run_dir):
    """By step. It fails unless each step from 1 is there once."""
    rows = [row for row in read_json_lines(run_dir / "metrics.jsonl") if "loss" in row]
    assert [row["step"] for row in rows] == list(range(1, len(rows) + 1))
    return [row["loss"] for row in rows]


def steps_made(run_dir):
    metrics = run_dir / "metrics.jsonl"
    return metrics.read_text().count('"loss"') if metrics.exists() else 0
