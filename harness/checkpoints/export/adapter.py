"""A LoRA adapter in PEFT's format. Projections that were trained fused share their `lora_A`."""

import functools
from pathlib import Path

from harness.checkpoints.folder import LoraDetails
from harness.checkpoints.pieces import PieceReader
from harness.models.families.decoder.weights import SourceModel, part_names
from harness.models.tensor_files import Array, PendingTensor, write_tensors
from netprobe.support.files import write_json


def adapter_names(weight_name: str) -> tuple[str, str]:
    layer = weight_name.removesuffix(".weight")
    return f"{layer}.lora_A", f"{layer}.lora_B"


def write_adapter(folder: Path, pieces: PieceReader, source: SourceModel, model_path: str, lora: LoraDetails) -> None:
    tensors, targets = [], set()
    for name in pieces.names():
        whole = pieces.whole(name)
        parts = part_names(name)
        values = source.unfuse(name, whole) if name.endswith("lora_B") else [whole] * len(parts)
        for part, value in zip(parts, values, strict=True):
            fetch = functools.partial(_transposed, value)
            tensors.append(PendingTensor(f"base_model.model.{part}.weight", pieces.tag(name), value.T.shape, fetch))
            targets.add(part.split(".")[-2])
    folder.mkdir(exist_ok=True)
    write_tensors(folder / "adapter_model.safetensors", tensors, {"format": "pt"})
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": model_path,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "lora_dropout": lora.dropout,
        "target_modules": sorted(targets),
        "bias": "none",
    }
    write_json(folder / "adapter_config.json", config)


def _transposed(array: Array) -> Array:
    return array.T
