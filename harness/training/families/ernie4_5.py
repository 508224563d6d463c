"""ERNIE 4.5's dense models, on the library's own classes."""

from paddleformers.transformers.ernie4_5 import modeling

from harness.protocol.job import Job
from harness.training.paddleformers_engine.finetuning import DecoderTraining
from harness.training.paddleformers_engine.model import ModelClasses

CLASSES = ModelClasses(modeling.Ernie4_5Config, modeling.Ernie4_5ForCausalLM, modeling.Ernie4_5ForCausalLMPipe)


def train(job: Job) -> None:
    DecoderTraining(job, CLASSES).run()
