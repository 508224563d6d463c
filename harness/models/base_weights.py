"""An ERNIE 4.5 folder's weights under the names and shapes that paddleformers trains with. It is only ever read.

| | paddleformers | `-PT` | `-Paddle` |
|---|---|---|---|
| prefix | `model.` | `model.` | `ernie.` or `model.` |
| a projection | [in, out] | [out, in] | [in, out] |
| query, key, value | fused, each key/value head after its queries | apart | apart, or side by side |
| gate, up | side by side | apart | apart, or side by side |
| an untied head | [vocabulary, hidden] | [vocabulary, hidden] | [hidden, vocabulary] |
"""

import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from harness.models.checksums import checksum
from harness.models.config import assumed_shared_experts
from harness.models.tensor_files import Array, StoredTensor, read_header
from netprobe.support.errors import DamagedError, InputError

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "up_gate_proj": ("gate_proj", "up_proj")}


def part_names(name: str) -> list[str]:
    """List the names of the tensors inside a fused tensor. For any other tensor, list its own name."""
    for fused, parts in FUSED.items():
        if f".{fused}." in name:
            return [name.replace(f".{fused}.", f".{part}.") for part in parts]
    return [name]


class SourceModel:
    def __init__(self, folder: Path | str, checksums: dict[str, str] | None = None) -> None:
        self.folder = Path(folder)
        self.checksums = dict(checksums or {})
        """Of each tensor that the run has read so far, by its stored name. It must never change."""
        self.config: dict[str, Any] = self.read_json("config.json")
        self.files: dict[str, dict[str, StoredTensor]] = {}
        self.metadata: dict[str, dict[str, str]] = {}
        for file in self._file_names():
            try:
                self.files[file], self.metadata[file] = read_header(self.folder / file)
            except DamagedError as error:
                raise InputError(f"model {self.folder}: {error}; download it again") from None
        self._stored = {_plain(name): tensor for file in self.files.values() for name, tensor in file.items()}
        if EMBEDDING not in self._stored:
            raise InputError(f"model {self.folder}: its weights have no {EMBEDDING}, so they are not ERNIE 4.5's")
        self.tied: bool = self.config.get("tie_word_embeddings", True)
        self.paddle_format = self._is_paddle_format()
        if self.config.get("model_type") == "ernie4_5_moe" and self.config.get("moe_num_shared_experts") is None:
            # The 300B `-Paddle` config leaves the key out and means none, where both libraries assume two.
            self.config["moe_num_shared_experts"] = assumed_shared_experts(self._stored)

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
        raise InputError(
            f"model {self.folder} has neither model.safetensors nor {INDEX}; "
            "the -PT and -Paddle releases of ERNIE 4.5 have one of them"
        )

    def _is_paddle_format(self) -> bool:
        """Detect the `-Paddle` format from the shape of a projection that is not square."""
        hidden = self._stored[EMBEDDING].shape[-1]
        for name, tensor in self._stored.items():
            if re.search(r"\.(k|qkv|up|up_gate)_proj\.weight$", name) and len(set(tensor.shape)) == 2:
                return tensor.shape[0] == hidden
        return any(name.startswith("ernie.") for file in self.files.values() for name in file)

    def trained_name(self, stored_name: str) -> str:
        """Return the name of the parameter that contains a stored tensor."""
        name = _plain(stored_name)
        for fused, parts in FUSED.items():
            name = re.sub(rf"\.({'|'.join(parts)})\.", f".{fused}.", name)
        return EMBEDDING if name == HEAD and self.tied else name

    def read(self, name: str) -> Array:
        parts = part_names(name)
        if len(parts) == 1 or name not in self._stored:
            return self._fuse(name, [self._oriented(part, self._whole(part)) for part in parts])
        stored = self._oriented(name, self._whole(name))
        return self._fuse(name, np.split(stored, self._qkv_bounds(), -1)) if self._regrouped(name) else stored

    def to_stored(self, stored_name: str, trained: Array) -> Array:
        """The inverse of `read`, for one stored tensor."""
        plain, name = _plain(stored_name), self.trained_name(stored_name)
        if plain != name and plain in part_names(name):
            trained = self.unfuse(name, trained)[part_names(name).index(plain)]
        elif self._regrouped(name):
            trained = np.concatenate(self.unfuse(name, trained), -1)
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
        name = _plain(stored_name)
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
        if name == HEAD:
            return array.T if self._stored[HEAD].shape != self._stored[EMBEDDING].shape else array
        return array.T if not self.paddle_format and name.endswith(("_proj.weight", ".gate.weight")) else array

    def _regrouped(self, name: str) -> bool:
        """Return whether a stored QKV tensor has another order than the trained one: only with grouped queries."""
        return ".qkv_proj." in name and self._key_value_heads != self.config["num_attention_heads"]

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


def _plain(stored_name: str) -> str:
    return re.sub(r"^ernie\.", "model.", stored_name)
