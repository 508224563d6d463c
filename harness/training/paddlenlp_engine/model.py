"""The classifier, with the pretrained encoder's weights.

The library's loader leaves a weight that it does not find at random, with a line in the log. Here that is an error.
"""

import zlib
from pathlib import Path
from typing import Any

import numpy as np
from paddlenlp.transformers import ErnieConfig, ErnieForSequenceClassification

from harness.checkpoints.description import Description, Format
from harness.models.config import read_config, read_shape
from harness.models.families.ernie3 import FAMILY
from harness.models.families.ernie3.names import is_transposed, transformers_name
from harness.models.folder import weight_files
from harness.models.pickled_arrays import read_pickled_arrays
from harness.models.tensor_files import Array, read_header
from harness.protocol.events import Note, emit
from harness.protocol.job import Job
from netprobe.support.errors import InputError

_TOKENIZER_FILES = ("vocab.txt", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json")
# What describes the model that came in, and not the one that goes out.
_STALE_SETTINGS = ("init_class", "init_args", "num_labels", "num_classes", "dtype", "torch_dtype", "problem_type")


def _read_weights(path: Path) -> dict[str, Array]:
    if path.suffix == ".safetensors":
        return {name: tensor.whole() for name, tensor in read_header(path)[0].items()}
    return read_pickled_arrays(path)


def _float32(array: Array) -> Array:
    if array.dtype == np.uint16:  # how Paddle hands over bfloat16
        return (array.astype(np.uint32) << 16).view(np.float32)
    return np.ascontiguousarray(array, np.float32)


def build_model(description: Description, recompute: bool) -> Any:
    """Build the classifier with random weights."""
    config = description.config | {"id2label": dict(enumerate(description.config["id2label"].values()))}
    model = ErnieForSequenceClassification(ErnieConfig(**config))
    model.ernie.encoder.enable_recompute = recompute
    return model


class Pretrained:
    def __init__(self, job: Job) -> None:
        assert job.recipe.model
        self._folder, self._seed = Path(job.prepared.exported or job.prepared.model_dir), job.recipe.train.seed
        files = weight_files(self._folder, FAMILY)
        self._weights = {
            name if name.startswith(("ernie.", "classifier.")) else f"ernie.{name}": array
            for path in files
            for name, array in _read_weights(path).items()
        }
        labels = job.prepared.labels
        self._keeps_head = read_shape(self._folder, {}).labels == labels
        config = {key: value for key, value in read_config(self._folder).items() if key not in _STALE_SETTINGS}
        config |= job.recipe.model.config | {
            "architectures": ["ErnieForSequenceClassification"],
            "id2label": dict(enumerate(labels)),
            "label2id": {label: index for index, label in enumerate(labels)},
        }
        stored_as: Format = "pdparams" if files[0].suffix == ".pdparams" else "safetensors"
        if any(".encoder.layer." in name for name in self._weights):
            stored_as = "transformers"
        present = [name for name in _TOKENIZER_FILES if (self._folder / name).exists()]
        tokenizer = {name: (self._folder / name).read_text(encoding="utf-8") for name in present}
        self.description = Description(stored_as, config, tokenizer)

    def build(self, recompute: bool, *, announce: bool) -> Any:
        model = build_model(self.description, recompute)
        for name, parameter in model.named_parameters():
            array = self._stored(name)
            if array is None:
                if announce and name.endswith("weight"):
                    emit(Note(f"{name.removesuffix('.weight')} starts from random weights"))
                deviation = model.config.initializer_range if name.endswith("weight") else 0
                array = np.random.RandomState([self._seed, zlib.crc32(name.encode())]).normal(
                    0, deviation, parameter.shape
                )
            if list(array.shape) != list(parameter.shape):
                raise InputError(
                    f"{self._folder}: {name} has the shape {list(array.shape)}, the config gives {parameter.shape}. "
                    "Use the model's own config.json, and check model.config."
                )
            parameter.set_value(_float32(array))
        self._weights.clear()
        return model

    def _stored(self, name: str) -> Array | None:
        """Return a parameter's pretrained values, or None for a new part of the classifier's head."""
        foreign = self.description.format == "transformers"
        array = self._weights.get(transformers_name(name) if foreign else name)
        if name.startswith("classifier.") and not self._keeps_head:
            return None
        if array is None and not name.startswith(("classifier.", "ernie.pooler.")):
            raise InputError(f"{self._folder}: the weights lack {name}, so they are not those of this config.json.")
        return array.T if array is not None and foreign and is_transposed(name) else array
