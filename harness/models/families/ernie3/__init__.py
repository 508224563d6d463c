"""ERNIE 1.0 to 3.0: encoders, which are finetuned to classify."""

from harness.models.families.arguments import common_problems
from harness.models.families.ernie3 import settings
from harness.models.families.family import SAFETENSORS, ModelFamily, sizes

_PDPARAMS = ("model_state.pdparams", "model_state.pdparams.index.json")
_VERSION_3 = {"vocab_size": 40000, "max_position_embeddings": 2048}

FAMILY = ModelFamily(
    name="ernie3",
    title="ERNIE 1.0 to 3.0",
    model_type="ernie",
    engine="paddlenlp",
    defaults={"intermediate_size": 3072, "max_position_embeddings": 512, "tie_word_embeddings": True},
    problems=(settings.problems, common_problems),
    warnings=(settings.warnings,),
    published={
        "ernie-3.0-base-zh": _VERSION_3 | sizes(12, 768, 12, 12, 3072),
        "ernie-3.0-medium-zh": _VERSION_3 | sizes(6, 768, 12, 12, 3072),
    },
    classifies=True,
    downloads=("*.pdparams", "*.safetensors", "pytorch_model.bin"),
    weight_files=(*SAFETENSORS, *_PDPARAMS, "pytorch_model.bin"),
    identifying_files=(*_PDPARAMS, *SAFETENSORS, "pytorch_model.bin"),
)
