"""ERNIE 4.5, dense and MoE, on paddleformers' Trainer."""

from harness.protocol.job import Job
from harness.training.paddleformers_engine.finetuning import DecoderTraining


def train(job: Job) -> None:
    DecoderTraining(job).run()
