"""The names of a model folder's tensors, read without NumPy and without the tensors."""

import json
from pathlib import Path

MAX_HEADER_BYTES = 100 << 20  # the limit of the safetensors format


def weight_names(folder: Path) -> list[str]:
    """List the tensors' names. The list is empty if the weights are absent or damaged."""
    index = folder / "model.safetensors.index.json"
    try:
        if index.exists():
            return list(json.loads(index.read_bytes())["weight_map"])
        with (folder / "model.safetensors").open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
            return list(json.loads(file.read(min(header_bytes, MAX_HEADER_BYTES))))
    except (OSError, ValueError, LookupError, TypeError):
        return []
