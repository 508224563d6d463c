"""Answer `train.sample_prompts` greedily. This uses the training's forward pass, so it works in every layout."""

from pathlib import Path

import numpy as np

from harness.data.batches import Sequence
from harness.data.store import MARK
from harness.objectives import objective_of
from harness.protocol.events import Note, emit
from harness.training.paddleformers_engine.feeding import Feeder
from harness.training.paddleformers_engine.loss import BestToken
from harness.training.paddleformers_engine.trainer import HarnessTrainer
from harness.training.session import StepTracker


def show_samples(when: str, session: StepTracker, trainer: HarnessTrainer, feeder: Feeder) -> None:
    train, data = session.job.recipe.train, session.job.recipe.data
    assert data
    if not train.sample_prompts:
        return
    prepared = session.job.prepared
    tokenizer = objective_of(session.job.recipe, prepared["engine"]).load_tokenizer(Path(prepared["model_dir"]), data)
    prompts = [list(tokenizer.prompt_ids(text)) for text in train.sample_prompts]
    replies: list[list[int]] = [[] for _ in prompts]
    unfinished, stop_ids = list(range(len(prompts))), tokenizer.stop_ids
    session.ranks.meet()
    for _ in range(train.sample_tokens):
        tokens = _next_tokens([prompts[row] + replies[row] for row in unfinished], session, trainer, feeder)
        going_on = {row: token for row, token in zip(unfinished, tokens, strict=True) if token not in stop_ids}
        for row, token in going_on.items():
            replies[row].append(token)
        unfinished = list(going_on)
        if session.stopping:
            return
        if not unfinished:
            break
    if session.ranks.rank == 0:
        for text, reply in zip(train.sample_prompts, replies, strict=True):
            emit(Note(f"{when}: {text!r} -> {tokenizer.decode(reply)!r}"))


def _next_tokens(rows: list[list[int]], session: StepTracker, trainer: HarnessTrainer, feeder: Feeder) -> list[int]:
    ranks, config = session.ranks, trainer.model.config
    # A marked token after each row puts a label on the row's last position.
    sequences = [Sequence((np.array([*row, MARK]),), len(row) + 1) for row in rows]
    criterion, chooser = trainer.criterion, BestToken(ranks.place.tp)
    fused_head, config.use_fused_head_and_loss_fn = config.use_fused_head_and_loss_fn, False
    trainer.use_criterion(chooser)
    trainer.forward_only([feeder.micro_batch(sequences, max(sequence.length for sequence in sequences))])
    trainer.use_criterion(criterion)
    config.use_fused_head_and_loss_fn = fused_head
    table = np.zeros((ranks.degrees.tp, len(rows), 2))
    if chooser.best and ranks.data_rank == 0:
        table[ranks.place.tp] = chooser.best
    table = np.reshape(session.add_up(table.ravel().tolist()), table.shape)
    return [int(table[table[:, row, 0].argmax(), row, 1]) for row in range(len(rows))]
