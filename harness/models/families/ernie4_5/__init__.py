"""ERNIE 4.5's dense text models."""

from dataclasses import replace

from harness.models.families.decoder import DECODER
from harness.models.families.family import sizes

SHARED_DEFAULTS = {
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": True,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
}
FAMILY = replace(
    DECODER,
    name="ernie4_5",
    title="ERNIE 4.5",
    model_type="ernie4_5",
    defaults=SHARED_DEFAULTS | {"head_dim": 128},
    published={"ernie-4.5-0.3b": {"vocab_size": 103424, **sizes(18, 1024, 16, 2, 3072)}},
    weights="harness.models.families.ernie4_5.weights:ErnieWeights",
)
