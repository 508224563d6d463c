"""The demos of DPO and pretraining, run as their first lines say."""

import pytest

from tests.rigs.commands import run_module
from tests.training.rig import evaluations_of, steps_of

pytestmark = [pytest.mark.paddle, pytest.mark.slow, pytest.mark.extended]


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("dpo-demo", "after training: 'What is the capital of France?' -> 'It is Paris.'"),
        ("pretrain-demo", "after training: 'The capital of France is' -> ' Paris."),
    ],
)
def test_a_demo_learns_the_capitals(tmp_path, name, learned):
    assert run_module("harness", "init", name, cwd=tmp_path).returncode == 0
    result = run_module("harness.run", f"{name}.yaml", cwd=tmp_path)
    assert result.returncode == 0 and learned in result.stdout, result.stdout
    # The pretraining demo evaluates on a part of its training text, and is told so.
    assert result.stdout.count("warning") == result.stdout.count("are in data.train too"), result.stdout
    run_dir = tmp_path / "runs" / name
    assert evaluations_of(run_dir)[-1][1] < steps_of(run_dir)[0]["loss"] / 3
