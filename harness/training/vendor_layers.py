"""Keep the vendor's `paddle_xpu` package from replacing the layers that are tested."""

import sys

_PACKAGE = "paddle_xpu"


def hide() -> None:
    """Call this before a Trainer's library is imported.

    If it can import that package, it takes every parallel linear layer, LoRA's layers and the output head from it. On
    ImportError it uses Paddle's own (`linear_utils.py`, `tensor_parallel_utils.py` and `lora_model.py`).
    """
    for name in [_PACKAGE, *(name for name in sys.modules if name.startswith(f"{_PACKAGE}."))]:
        sys.modules[name] = None  # type: ignore[assignment]
