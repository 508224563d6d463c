"""Seeded random weights in a safetensors file, with the standard library alone: `init` runs on a bare install."""

import json
import math
import random
import struct
from pathlib import Path

Shapes = dict[str, tuple[int, ...]]


def write_random_weights(path: Path, shapes: Shapes, *, deviation: float, seed: int, framework: str) -> None:
    """Write normally distributed weights. Their mean is 0, or 1 for the scale of a norm."""
    generator = random.Random(seed)
    header: dict[str, object] = {"__metadata__": {"format": framework}}
    body = bytearray()
    for name, shape in shapes.items():
        mean, count, start = float("norm" in name and name.endswith("weight")), math.prod(shape), len(body)
        body += struct.pack(f"<{count}f", *(generator.gauss(mean, deviation) for _ in range(count)))
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(body)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + body)
