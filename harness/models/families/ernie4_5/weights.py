"""ERNIE 4.5's `-Paddle` format, beside its `-PT` format, which is Hugging Face's.

It has the prefix `ernie.` or `model.`, and holds a projection as [in, out] and an untied head as [hidden, vocabulary].
Query, key and value may lie side by side in one tensor, and so may gate and up.
"""

import re

import numpy as np

from harness.models.families.decoder.weights import EMBEDDING, HEAD, SourceModel
from harness.models.tensor_files import Array


class ErnieWeights(SourceModel):
    def _plain(self, stored_name: str) -> str:
        return re.sub(r"^ernie\.", "model.", stored_name)

    def _is_paddle_format(self) -> bool:
        """It shows in the shape of a projection that is not square."""
        hidden = self._stored[EMBEDDING].shape[-1]
        for name, tensor in self._stored.items():
            if re.search(r"\.(k|qkv|up|up_gate)_proj\.weight$", name) and len(set(tensor.shape)) == 2:
                return tensor.shape[0] == hidden
        return any(name.startswith("ernie.") for file in self.files.values() for name in file)

    def read(self, name: str) -> Array:
        if name not in self._stored:
            return super().read(name)
        stored = self._oriented(name, self._whole(name))
        return self._fuse(name, np.split(stored, self._qkv_bounds(), -1)) if self._regrouped(name) else stored

    def to_stored(self, stored_name: str, trained: Array) -> Array:
        if self._regrouped(stored_name):
            trained = np.concatenate(self.unfuse(stored_name, trained), -1)
        return super().to_stored(stored_name, trained)

    def _oriented(self, name: str, array: Array) -> Array:
        if name == HEAD and self._stored[HEAD].shape != self._stored[EMBEDDING].shape:
            return array.T
        return super()._oriented(name, array)

    def _regrouped(self, name: str) -> bool:
        """Return whether a stored QKV tensor has another order than the trained one: only with grouped queries."""
        return ".qkv_proj." in name and self._key_value_heads != self.config["num_attention_heads"]
