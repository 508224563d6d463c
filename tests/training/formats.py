"""A -PT model as ERNIEKit stores it, written from that format's description and not with the harness's reader."""

import json
import shutil

import numpy as np
from safetensors.numpy import load_file, save_file


def write_paddle_format(source, folder, *, fused=True):
    """In two shards."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    weights = {
        name.replace("model.", "ernie.", 1): array.T
        if name.endswith(("_proj.weight", "gate.weight", "head.weight"))
        else array
        for name, array in load_file(source / "model.safetensors").items()
    }
    for whole, parts in (("qkv", ("q", "k", "v")), ("up_gate", ("gate", "up"))) if fused else ():
        for first in [name for name in weights if f".{parts[0]}_proj." in name]:
            name = first.replace(f".{parts[0]}_proj.", ".{}_proj.")
            weights[name.format(whole)] = np.concatenate([weights.pop(name.format(part)) for part in parts], -1)
    files = {name: f"model-0000{index % 2 + 1}-of-00002.safetensors" for index, name in enumerate(weights)}
    for file in set(files.values()):
        save_file({n: np.ascontiguousarray(a) for n, a in weights.items() if files[n] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder
