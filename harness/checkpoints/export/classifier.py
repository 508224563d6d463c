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
from harness.checkpoints.folder import DamagedCheckpoint, Manifest
from harness.checkpoints.pieces import PieceReader
from harness.models.checksums import checksum
from harness.models.families.ernie3.names import is_transposed, transformers_name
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

    def as_file(self, rank: int, names: list[str]) -> dict[str, bytes]:
        content = {"version": 1, "weights": names, "model": asdict(self)}
        return {f"description-{rank}.json": json.dumps(content).encode()}


def read_description(checkpoint: Path) -> tuple[Description, list[str]]:
    """Return a checkpoint's description of its model, and the names of its weights."""
    try:
        path = min(checkpoint.glob("description-*.json"))
        content, files = path.read_bytes(), {file.name: file for file in Manifest.read(checkpoint).files}
        if files[path.name].checksum not in (None, checksum(content)):
            raise DamagedCheckpoint(checkpoint, f"{path.name} has a wrong checksum")
        saved = json.loads(content)
        return Description(**saved["model"]), saved["weights"]
    except (OSError, ValueError, LookupError, TypeError, DamagedError):
        raise DamagedCheckpoint(checkpoint, "it has no readable description of its model") from None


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
