"""A model's config and shape, from its folder or, for a published model that is not here yet, from its family."""

import json
import pkgutil
import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

from harness.models.families import FAMILIES, ModelShape, family_of
from netprobe.support.errors import InputError

if TYPE_CHECKING:
    from harness.models.families.decoder.weights import SourceModel


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON ({error}). Repair it, or fetch it again.") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: must hold a JSON object. Fetch it again.")
    return value


def config_file(folder: Path) -> Path:
    """Return the path of the config. Before its release 2.5, PaddleNLP named it model_config.json."""
    old = folder / "model_config.json"
    return old if old.exists() and not (folder / "config.json").exists() else folder / "config.json"


def read_config(folder: Path) -> dict[str, Any]:
    file = config_file(folder)
    if not file.exists():
        inside = sorted(folder.glob("*/config.json"))
        hint = f"Did you mean {inside[0].parent}?" if inside else "Name the folder that holds the model's files."
        raise InputError(f"model.path: there is no config.json in {folder}. {hint}")
    config = read_json_object(file)
    if str(config.get("init_class", "")).startswith(("ErnieModel", "ErnieFor")):
        config = {"model_type": "ernie", **next(iter(config.get("init_args", ())), {}), **config}
    return family_of(config, str(file)).complete(config, folder)


def read_shape(folder: Path, overrides: dict[str, Any]) -> ModelShape:
    config, place = read_config(folder) | overrides, str(config_file(folder))
    return ModelShape.of(family_of(config, place), config, place)


def published_shape(name: str, overrides: dict[str, Any]) -> ModelShape | None:
    short = re.sub(r"(-base|-thinking|-instruct)?(-(pt|paddle))?$", "", name.rpartition("/")[2].lower())
    family = next((family for family in FAMILIES.values() if short in family.published), None)
    return ModelShape.of(family, family.published[short] | overrides, name) if family else None


def open_weights(folder: Path | str, checksums: dict[str, str] | None = None) -> "SourceModel":
    """Open a decoder's weights. `checksums` are those that a run has recorded of them."""
    config = read_config(Path(folder))
    family = family_of(config, str(folder))
    if not family.weights:
        raise InputError(f"model {folder} is {family.title}, so it is not the model that this run started from")
    return pkgutil.resolve_name(family.weights)(Path(folder), family, config, checksums)
