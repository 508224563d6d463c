"""A classifier as a model folder, in the format that its encoder came in. No Paddle."""

import os
import pickle
from functools import partial
from pathlib import Path

import numpy as np

from harness.checkpoints.description import Description, read_description
from harness.checkpoints.folder import WEIGHTS_PREFIX
from harness.checkpoints.pieces import PieceReader
from harness.models.families.ernie3.names import is_transposed, transformers_name
from harness.models.tensor_files import Array, PendingTensor, write_tensors
from netprobe.support.files import write_atomically, write_json


def export_checkpoint(checkpoint: Path, out_dir: Path) -> None:
    description, names = read_description(checkpoint)
    reader = PieceReader(checkpoint, prefix=WEIGHTS_PREFIX)
    write_model(out_dir, description, {name: reader.whole(name) for name in names})


def write_model(folder: Path, description: Description, weights: dict[str, Array]) -> None:
    foreign = description.format == "transformers"
    if foreign:
        weights = {
            transformers_name(name): array.T if is_transposed(name) else array for name, array in weights.items()
        }
    if description.format == "pdparams":
        with (folder / "model_state.pdparams").open("wb") as file:
            pickle.dump({name: np.asarray(array, np.float32) for name, array in weights.items()}, file, protocol=4)
            file.flush()
            os.fsync(file.fileno())
    else:
        tensors = [
            PendingTensor(name, "F32", array.shape, partial(np.asarray, array)) for name, array in weights.items()
        ]
        write_tensors(folder / "model.safetensors", tensors, {"format": "pt" if foreign else "np"})
    write_json(folder / "config.json", description.config)
    for name, text in description.tokenizer_files.items():
        write_atomically(folder / Path(name).name, text)
