"""The demo from an installation outside the checkout.

pip makes a real bare install. The 2 GB of the extras are then lent from the tests' own virtualenv.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile

import pytest

from tests.rigs.commands import ROOT, clean_env, read_json_lines, run_module

pytestmark = pytest.mark.paddle


def call(*command, cwd):
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=clean_env(PYTHONPATH=""), capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.fixture
def source(tmp_path):
    folder = tmp_path / "source"
    for name in ("harness", "netprobe", "recipes"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__", "model")
        )
    for name in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, folder)
    return folder


class Installation:
    def __init__(self, folder, requirement):
        self._venv, self.work = folder / "venv", folder / "work"
        venv.create(self._venv, symlinks=True)
        self.work.mkdir()
        call(sys.executable, "-m", "pip", "--python", self._venv, "install", "--no-compile", requirement, cwd=folder)

    def run(self, *arguments, code=0):
        result = run_module(*arguments, cwd=self.work, python=self._venv / "bin/python", env={"PYTHONPATH": ""})
        assert result.returncode == code, result.stdout
        return result.stdout

    def add_extras(self):
        """A path in a .pth file comes last, and its own .pth files, such as the checkout's, are not read."""
        (packages,) = self._venv.glob("lib/python*/site-packages")
        (packages / "extras.pth").write_text(sysconfig.get_path("purelib") + os.linesep)


@pytest.mark.slow
def test_from_a_wheel_the_demo_learns_its_replies(source, tmp_path):
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", source, cwd=tmp_path)
    shutil.rmtree(source)
    (wheel,) = tmp_path.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        assert "harness/shipped/ernie3-demo/train.csv" in archive.namelist()
    installed = Installation(tmp_path, wheel)
    installed.run("harness", "init")
    assert "144 records" in installed.run("harness.run", "demo.yaml", "--local-nodes", 2, "--dry-run")
    refusal = installed.run("harness.run", "demo.yaml", "--local-nodes", 2, code=2)
    assert f"-m pip install '{wheel}[cpu,paddleformers]'" in refusal

    installed.add_extras()
    console = installed.run("harness.run", "demo.yaml", "--local-nodes", 2)
    before, after = console.split("after training", 1)
    assert "preflight passed" in before and "before training" in before
    for reply in ("The capital of France is Paris.", "中国的首都是北京。"):
        assert reply in after and reply not in before
    assert read_json_lines(installed.work / "runs/demo/metrics.jsonl")[-1]["eval_loss"] < 0.5
    assert (installed.work / "runs/demo/model/config.json").exists()


@pytest.mark.slow
@pytest.mark.extended
def test_from_a_git_url_the_demo_trains(source, tmp_path):
    author = ("-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "Snapshot")):
        call("git", *command, cwd=source)
    installed = Installation(tmp_path, f"git+file://{source}")
    installed.run("harness", "init")
    refusal = installed.run("harness.run", "demo.yaml", "--local-nodes", 2, code=2)
    assert f"pip install 'fleet-harness[cpu,paddleformers] @ git+file://{source}@" in refusal

    installed.add_extras()
    installed.run("harness.run", "demo.yaml", "train.max_steps=12", "train.sample_prompts=[]", "--local-nodes", 2)
    metrics = read_json_lines(installed.work / "runs/demo/metrics.jsonl")
    assert metrics[-1]["eval_loss"] < metrics[0]["eval_loss"] - 1
