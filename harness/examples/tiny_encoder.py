"""A small, seeded ERNIE 3.0 encoder in PaddleNLP's format, for the classification demo and for tests."""

import re
import string
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from harness.examples.weights import Shapes, write_random_weights
from netprobe.support.files import write_json

_SPECIAL_TOKENS = ["[PAD]", "[CLS]", "[SEP]", "[MASK]", "[UNK]"]
_CONFIG = {
    "architectures": ["ErnieModel"],
    "model_type": "ernie",
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "type_vocab_size": 4,
    "task_type_vocab_size": 3,
    "use_task_id": True,
    "hidden_act": "gelu",
    "hidden_dropout_prob": 0.1,
    "attention_probs_dropout_prob": 0.1,
    "initializer_range": 0.05,
    "pad_token_id": 0,
}


def write_tiny_encoder(folder: Path | str, *, seed: int = 0, corpus: Iterable[str] = (), **config: Any) -> Path:
    """Write the model. `config` overrides config.json. The vocabulary has all ASCII and `corpus`'s words."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    letters = string.ascii_lowercase + string.digits
    words = sorted({word for text in corpus for word in re.findall(r"[a-z]+|\S", text.lower())})
    tokens = dict.fromkeys([*_SPECIAL_TOKENS, *letters, *(f"##{c}" for c in letters), *string.punctuation, *words])
    (folder / "vocab.txt").write_text("".join(f"{token}\n" for token in tokens), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", {"tokenizer_class": "ErnieTokenizer", "do_lower_case": True})
    config = {**_CONFIG, "vocab_size": len(tokens), **config}
    write_json(folder / "config.json", config)
    write_random_weights(
        folder / "model.safetensors", _shapes(config), deviation=config["initializer_range"], seed=seed, framework="np"
    )
    return folder


def _shapes(config: dict[str, Any]) -> Shapes:
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    tables = {"word": "vocab_size", "position": "max_position_embeddings", "token_type": "type_vocab_size"}
    tables |= {"task_type": "task_type_vocab_size"} if config["use_task_id"] else {}
    shapes: Shapes = {f"embeddings.{name}_embeddings.weight": (config[size], hidden) for name, size in tables.items()}
    with_bias: Shapes = {"embeddings.layer_norm": (hidden,), "pooler.dense": (hidden, hidden)}
    layer: Shapes = {f"self_attn.{name}_proj": (hidden, hidden) for name in ("q", "k", "v", "out")}
    layer |= {"linear1": (hidden, inner), "linear2": (inner, hidden), "norm1": (hidden,), "norm2": (hidden,)}
    for index in range(config["num_hidden_layers"]):
        with_bias |= {f"encoder.layers.{index}.{name}": shape for name, shape in layer.items()}
    for name, shape in with_bias.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return {f"ernie.{name}": shape for name, shape in shapes.items()}
