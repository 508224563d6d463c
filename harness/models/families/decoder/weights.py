"""A decoder's weights under the names and shapes that paddleformers trains with. The folder is only ever read.

| | paddleformers | Hugging Face's format |
|---|---|---|
| a projection | [in, out] | [out, in] |
| query, key, value | fused, each key/value head after its queries | apart |
| gate, up | side by side | apart |
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from harness.models.checksums import checksum
from harness.models.families.family import Config, ModelFamily
from harness.models.tensor_files import Array, StoredTensor, read_header
from harness.recipe.lora_targets import PARTS
from netprobe.support.errors import DamagedError, InputError

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FUSED = {fused: parts for fused, parts in PARTS.items() if len(parts) > 1}


def part_names(name: str) -> list[str]:
    """List the names of the tensors inside a fused tensor. For any other tensor, list its own name."""
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return [name.replace(f".{fused}.", f".{part}.") for part in parts]
    return [name]


class SourceModel:
    def __init__(self, folder: Path, family: ModelFamily, config: Config, checksums: dict[str, str] | None) -> None:
        self.folder, self.family, self.config = folder, family, config
        self.checksums = dict(checksums or {})
        """Of each tensor that the run has read so far, by its stored name. It must never change."""
        self.files: dict[str, dict[str, StoredTensor]] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        for file in self._file_names():
            try:
                self.files[file], self.metadata[file] = read_header(self.folder / file)
            except DamagedError as error:
                raise InputError(f"model {self.folder}: {error}; download it again") from None
        self._stored = {self._plain(name): tensor for file in self.files.values() for name, tensor in file.items()}
        if EMBEDDING not in self._stored:
            raise InputError(f"model {self.folder}: its weights have no {EMBEDDING}, so they are not {family.title}'s")
        self.tied: bool = family.with_defaults(config)["tie_word_embeddings"]
        self.paddle_format = self._is_paddle_format()

    def _is_paddle_format(self) -> bool:
        """Return whether the files hold a projection as [in, out]."""
        return False

    def _plain(self, stored_name: str) -> str:
        """Return a tensor's name in Hugging Face's format."""
        return stored_name

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            return dict(json.loads((self.folder / name).read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"model {self.folder}: {name} cannot be read: {error}") from None

    def _file_names(self) -> list[str]:
        if (self.folder / INDEX).exists():
            names = sorted(set(map(str, self.read_json(INDEX).get("weight_map", {}).values())))
            if outside := [name for name in names if Path(name).name != name]:
                raise InputError(f"model {self.folder}: {INDEX} names {outside[0]}, which is not in the folder itself")
            return names
        if (self.folder / "model.safetensors").exists():
            return ["model.safetensors"]
        raise InputError(f"model {self.folder} has neither model.safetensors nor {INDEX}; fetch the whole model")

    def trained_name(self, stored_name: str) -> str:
        """Return the name of the parameter that contains a stored tensor."""
        name = self._plain(stored_name)
        for fused, parts in FUSED.items():
            name = re.sub(rf"\.({'|'.join(parts)})\.", f".{fused}.", name)
        return EMBEDDING if name == HEAD and self.tied else name

    def read(self, name: str) -> Array:
        return self._fuse(name, [self._oriented(part, self._whole(part)) for part in part_names(name)])

    def to_stored(self, stored_name: str, trained: Array) -> Array:
        """The inverse of `read`, for one stored tensor."""
        plain, name = self._plain(stored_name), self.trained_name(stored_name)
        if plain != name and plain in part_names(name):
            trained = self.unfuse(name, trained)[part_names(name).index(plain)]
        return self._oriented(plain, trained)

    def unfuse(self, name: str, array: Array) -> list[Array]:
        """Split a fused tensor along its last axis, in the order of `part_names`."""
        if ".qkv_proj." not in name:
            return np.split(array, len(part_names(name)), -1)
        rows, groups = array.shape[:-1], self._key_value_heads
        grouped = np.split(array.reshape(*rows, groups, -1), [bound // groups for bound in self._qkv_bounds()], -1)
        return [part.reshape(*rows, -1) for part in grouped]

    def _fuse(self, name: str, parts: list[Array]) -> Array:
        if ".qkv_proj." not in name:
            return parts[0] if len(parts) == 1 else np.concatenate(parts, -1)
        rows = parts[0].shape[:-1]
        return np.concatenate([part.reshape(*rows, self._key_value_heads, -1) for part in parts], -1).reshape(*rows, -1)

    def _whole(self, name: str) -> Array:
        if name not in self._stored:
            raise InputError(f"model {self.folder}: config.json calls for {name}, which the weights do not have")
        return self.as_stored(name)

    def as_stored(self, stored_name: str) -> Array:
        name = self._plain(stored_name)
        stored = self._stored[name]
        try:
            values = stored.read()
        except (DamagedError, OSError) as error:
            raise InputError(f"model {self.folder}: {error}; download it again") from None
        found = checksum(values.view(np.uint8))
        if self.checksums.setdefault(name, found) != found:
            raise InputError(
                f"{stored.path} has changed since this run began: {name} has other values, so this is not the model "
                "that this run started from. Restore that file, or train again in a new output_dir."
            )
        return values.reshape(stored.shape)

    def _oriented(self, name: str, array: Array) -> Array:
        """Transpose a tensor if the file and the training store it differently. This works in both directions."""
        return array.T if not self.paddle_format and name.endswith(("_proj.weight", ".gate.weight")) else array

    @property
    def _key_value_heads(self) -> int:
        return self.config.get("num_key_value_heads") or self.config["num_attention_heads"]

    @property
    def head_dim(self) -> int:
        """The size of a head, from the weights. The two libraries disagree when config.json does not give it."""
        output = next(tensor for name, tensor in self._stored.items() if name.endswith(".o_proj.weight"))
        return output.shape[0 if self.paddle_format else 1] // self.config["num_attention_heads"]

    def _qkv_bounds(self) -> list[int]:
        queries = self.config["num_attention_heads"] * self.head_dim
        return [queries, queries + self._key_value_heads * self.head_dim]
