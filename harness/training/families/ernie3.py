"""ERNIE 1.0 to 3.0, on PaddleNLP's classifier."""

from harness.protocol.job import Job
from harness.training.paddlenlp_engine.finetuning import ClassifierFinetuning


def train(job: Job) -> None:
    ClassifierFinetuning(job).run()
