"""ERNIE 4.5, dense and MoE, on paddleformers' Trainer."""

from harness.protocol.job import Job
from harness.training.paddleformers_engine.finetuning import ChatFinetuning


def train(job: Job) -> None:
    ChatFinetuning(job).run()
