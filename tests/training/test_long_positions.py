"""A record beyond position 2,048, while the rotary layer's matrix products are rounded to TF32 as on a P800."""

import pytest

from tests.data.rig import chat, write_records
from tests.training.rig import Task, patched, steps_of

pytestmark = [pytest.mark.paddle, pytest.mark.slow]


@pytest.mark.parametrize(("kind", "stages"), [("ernie4_5", 1), ("ernie4_5_moe", 2)])
def test_the_loss_is_that_of_transformers(kind, stages, reference, run_dir, tmp_path):
    # Large weights and wide heads make attention depend sharply on the positions.
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 64}
    task = Task.write(tmp_path / "task", model_type=kind, initializer_range=0.3, **heads)
    data = write_records(tmp_path / "long.jsonl", [chat(" ".join(map(str, range(550))), "the last number is 549")])
    one_step = ["train.max_steps=1", "train.global_batch_size=1", "train.micro_batch_size=1", "data.eval=null"]
    in_tf32 = patched("tf32_in_the_rotary_layer")
    task.run(run_dir, f"data.train={data}", f"parallel.pp={stages}", *one_step, *in_tf32, workers=stages)
    (step,) = steps_of(run_dir)
    assert step["tokens"] > 2048
    assert step["loss"] == pytest.approx(reference.ask("evaluate", model=task.folder / "base", data=data), abs=1e-3)
