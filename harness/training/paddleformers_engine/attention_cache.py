"""Attention with a key/value cache. The library's own cache is an argument, which a pipeline does not pass on."""

from typing import Any

import numpy as np
import paddle

from harness.data.store import Array

BLOCK = 64
"""The cache grows by this many positions. So most tokens cause no copy, and a card sees few distinct shapes."""
_HIDDEN = -1e30


class AttentionCache:
    """The keys and values of this rank's layers, for rows that are padded on the left and all grow together."""

    def __init__(self, padding: Array) -> None:
        """`padding` counts each row's positions before its first token."""
        self._padding = padding
        self._layers: dict[int, list[Any]] = {}
        self._start = self._stop = 0
        self._mask: Any = None

    def advance(self, length: int) -> Array:
        """Prepare for a forward pass with this many new tokens in each row, and return their positions."""
        self._start, self._stop = self._stop, self._stop + length
        queries, keys = np.arange(self._start, self._stop), np.arange(-(-self._stop // BLOCK) * BLOCK)
        # The mask is made on the card: for a long prompt, the masks of all its parts are gigabytes.
        row, query, key = map(paddle.to_tensor, (self._padding.reshape(-1, 1, 1, 1), queries[:, None], keys))
        with paddle.amp.auto_cast(enable=False):
            self._mask = ((key > query).astype("float32") + (row > key).astype("float32")) * _HIDDEN
        return np.maximum(queries - self._padding[:, None], 0)

    def keep(self, rows: Array) -> None:
        self._padding, index = self._padding[rows], paddle.to_tensor(rows)
        for pair in self._layers.values():
            pair[:] = [paddle.gather(tensor, index) for tensor in pair]

    def attend(self, layer: Any, query: Any, key: Any, value: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        """One of the library's attention functions. The tensors are [rows, heads, new tokens, head size]."""
        rows, heads, length, size = query.shape
        with paddle.amp.auto_cast(enable=False):
            keys, values = self._store(layer.layer_idx, key.astype(query.dtype), value.astype(query.dtype))
            # The queries that share a key/value head go through it together, so the cache is not repeated.
            grouped = [rows, keys.shape[1], heads // keys.shape[1] * length, -1]
            scores = paddle.matmul(query.contiguous().reshape(grouped), keys, transpose_y=True).astype("float32")
            weights = paddle.nn.functional.softmax(scores.reshape([rows, heads, length, -1]) * scaling + self._mask)
            output = paddle.matmul(weights.astype(values.dtype).reshape(grouped), values)
        by_token = output.reshape([rows, heads, length, size]).transpose([0, 2, 1, 3]).contiguous()
        return by_token.reshape([rows, length, heads * size]), None

    def _store(self, layer: int, *new: Any) -> list[Any]:
        rows, heads, _, size = new[0].shape
        pair, room = self._layers.setdefault(layer, [None, None]), self._mask.shape[-1]
        for side, (old, tensor) in enumerate(zip(pair, new, strict=True)):
            if missing := room - (0 if old is None else old.shape[2]):
                more = paddle.zeros([rows, heads, missing, size], tensor.dtype)
                pair[side] = more if old is None else paddle.concat([old, more], 2)
            pair[side][:, :, self._start : self._stop] = tensor.contiguous()
        return pair
