"""The baseline: paddleformers' own loader, Trainer, loss and clipping on one worker, with batches made beforehand.

`python -m benchmarks.bare_trainer grouped|in-order RECIPE [key=value ...]` writes metrics.jsonl.
"""

import json
import shutil
import sys
from pathlib import Path
from typing import Any

import paddle
from paddleformers.trainer import Trainer, TrainerCallback, TrainingArguments
from paddleformers.transformers import Ernie4_5Config, Ernie4_5ForCausalLM

from harness.data.batches import TrainingBatches, collate
from harness.prepare.node import prepare
from harness.protocol.job import Job, Shape
from harness.recipe.load import load_recipe
from harness.training import cpu_shims


class StepWriter(TrainerCallback):
    def __init__(self, path: Path, tokens: list[int]) -> None:
        self._path, self._steps = path, enumerate(tokens, start=1)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        step, tokens = next(self._steps)
        with self._path.open("a") as file:
            print(json.dumps({"step": step, "tokens": tokens}), file=file)


def main(order: str, recipe_path: str, *overrides: str) -> None:
    cpu_shims.install()
    recipe = load_recipe(recipe_path, list(overrides))
    recipe.run_dir.mkdir()
    job = Job(recipe=recipe, shape=Shape(device="cpu", nnodes=1, nproc_per_node=1))
    job = job.model_copy(update={"prepared": prepare(job)})
    batches, size = TrainingBatches(job), recipe.train.micro_batch_size
    micro_batches, tokens = [], []
    for step in range(1, batches.total_steps + 1):
        sequences = batches.sequences(step)
        tokens.append(sum(sequence.length for sequence in sequences))
        if order == "grouped":
            sequences.sort(key=lambda sequence: -sequence.length)
        for rows in (sequences[start : start + size] for start in range(0, len(sequences), size)):
            arrays = collate(rows, -(-max(row.length for row in rows) // 8) * 8)
            micro_batches.append({name: paddle.to_tensor(array) for name, array in arrays.items()})

    class BareTrainer(Trainer):
        def get_train_dataloader(self, dense_tensor_idx: Any = None) -> Any:
            return iter(micro_batches)

    arguments = TrainingArguments(
        output_dir=str(recipe.run_dir),
        device="cpu",
        max_steps=batches.total_steps,
        per_device_train_batch_size=size,
        gradient_accumulation_steps=recipe.train.global_batch_size // size,
        learning_rate=recipe.train.learning_rate,
        lr_scheduler_type="cosine",
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        amp_master_grad=False,
    )
    folder = shutil.copytree(job.prepared.model_dir, recipe.run_dir / "base")  # the loader writes into it
    config = Ernie4_5Config.from_pretrained(str(folder))
    config.fuse_rms_norm = False
    model = Ernie4_5ForCausalLM.from_pretrained(str(folder), config=config, dtype="float32")
    writer = StepWriter(recipe.run_dir / "metrics.jsonl", tokens)
    BareTrainer(model=model, args=arguments, callbacks=[writer]).train()


if __name__ == "__main__":
    main(*sys.argv[1:])
