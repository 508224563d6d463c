"""Sequence classification with ERNIE 1.0 to 3.0, on PaddleNLP's Trainer."""

from harness.protocol.job import Job


def train(job: Job) -> None:
    # The agent imports this package for `settings`, and must not get Paddle with it.
    from harness.training.paddlenlp_engine.finetuning import Finetuning

    Finetuning(job).run()
