"""Paddle 3.3.0, which the vendor's guides install, with the packages that our extras resolve to."""

import subprocess
import sys

import pytest

from harness.diagnosis.classify import classify
from tests.rigs.commands import ROOT, clean_env, run_module
from tests.training.rig import logs

PADDLE_330 = ROOT / ".venv-paddle330"


@pytest.mark.paddle
@pytest.mark.slow
def test_tensor_and_pipeline_parallelism_train_as_in_transformers(dense, reference, run_dir):
    if not (PADDLE_330 / ".ready").exists():
        pytest.skip("needs .venv-paddle330, which `make test-slow` sets up")
    env = {"PYTHONPATH": f"{PADDLE_330}:{ROOT}"}
    ask = [sys.executable, "-c", "import paddle; print(paddle.__version__)"]
    assert subprocess.check_output(ask, env=clean_env(**env), text=True, timeout=300).split()[-1] == "3.3.0"
    arguments = dense.arguments(run_dir, ["parallel.tp=2", "parallel.pp=2"], workers=4)
    result = run_module("harness.run", *arguments, cwd=dense.folder, env=env)
    assert result.returncode == 0, result.stdout + logs(run_dir)
    reference.check(dense, run_dir)


@pytest.mark.parametrize(
    ("exception", "blames_protobuf"),
    [
        ("TypeError: tensor_parallel_configs is not a attribute of DistributedStrategy", True),
        ("TypeError: hybrid_configs is not a attribute of DistributedStrategy", True),
        ("AttributeError: 'google._upb._message.FieldDescriptor' object has no attribute 'label'", True),
        ("TypeError: hybird_configs is not a attribute of DistributedStrategy", False),
    ],
)
def test_a_script_that_protobuf_7_breaks_is_told_so_and_a_typo_is_not(exception, blames_protobuf):
    failure = classify(["Traceback (most recent call last):", '  File "train.py", line 5, in <module>', exception], 1)
    assert ("protobuf<7" in failure.fix and not failure.retry) == blames_protobuf
