"""The model families. Each has one folder here, and its Paddle half in `harness.training.families`."""

from importlib import import_module

from harness.models.families.family import Config, ModelFamily, ModelShape
from netprobe.support.errors import InputError

__all__ = ["FAMILIES", "ModelFamily", "ModelShape", "default_family", "family_of"]

_NAMES = ("ernie4_5", "ernie4_5_moe", "ernie3", "llama", "qwen2", "qwen3")
FAMILIES: dict[str, ModelFamily] = {name: import_module(f"{__name__}.{name}").FAMILY for name in _NAMES}


def family_of(config: Config, place: str) -> ModelFamily:
    for family in FAMILIES.values():
        if family.model_type == config.get("model_type"):
            return family
    known = ", ".join(f"{family.title} ({family.model_type})" for family in FAMILIES.values())
    raise InputError(
        f"{place}: model_type is {str(config.get('model_type'))!r}. The built-in trainer finetunes {known}. Run your "
        "own script for other models, with `command`."
    )


def default_family(engine: str) -> ModelFamily:
    """Return the first family of an engine. The others have the same kind of records, files and checkpoints."""
    return next(family for family in FAMILIES.values() if family.engine == engine)
