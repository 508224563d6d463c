"""ERNIE 4.5, dense and MoE, on paddleformers' Trainer."""

from harness.protocol.job import Job


def train(job: Job) -> None:
    # The agent imports this package for `settings`, and must not get Paddle with it.
    from harness.training.paddleformers_engine.finetuning import Finetuning

    Finetuning(job).run()
