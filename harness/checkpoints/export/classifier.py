"""A classifier as a model folder, in the format that its encoder came in. No Paddle."""

import json
import os
import pickle
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from harness.checkpoints.export.model_folder import WEIGHTS_PREFIX
from harness.checkpoints.pieces import PieceReader
from harness.models.encoder_names import is_transposed, transformers_name
from harness.models.tensor_files import Array, PendingTensor, write_tensors
from netprobe.support.errors import DamagedError
from netprobe.support.files import write_atomically, write_json

Format = Literal["pdparams", "safetensors", "transformers"]


@dataclass(frozen=True)
class Description:
    """All of a model folder but its weights. A checkpoint holds it, so that export needs nothing else."""

    format: Format
    config: dict[str, Any]
    tokenizer_files: dict[str, str]

    def save(self, folder: Path, rank: int, names: list[str]) -> Path:
        path = folder / f"description-{rank}.json"
        write_json(path, {"version": 1, "weights": names, "model": asdict(self)})
        return path


def export_checkpoint(checkpoint: Path, out_dir: Path) -> None:
    try:
        saved = json.loads(min(checkpoint.glob("description-*.json")).read_bytes())
        description, names = Description(**saved["model"]), saved["weights"]
    except (ValueError, LookupError, TypeError):
        raise DamagedError("it has no readable description of its model") from None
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
