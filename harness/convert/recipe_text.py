"""Put the converted sections together, check them as a recipe, and write its text."""

import textwrap
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from harness import planning
from harness.convert.config import ForeignConfig, account_for_the_rest
from harness.convert.layout import convert_layout
from harness.convert.sections import data_section, model_section, train_section
from harness.protocol.job import resolve_shape
from harness.recipe.cluster import Cluster
from harness.recipe.document import Document
from harness.recipe.fields import Scalar, infer_types
from harness.recipe.hosts import read_hosts
from harness.recipe.load import validate
from harness.recipe.schema import RECIPE_VERSION, Recipe
from netprobe.records.inventory import Cards
from netprobe.support.errors import InputError


@dataclass(frozen=True)
class Conversion:
    text: str
    notes: list[str]
    """Everything that was not carried over as it stood."""


def convert(path: Path, overrides: Iterable[str] = ()) -> Conversion:
    """`overrides` are `key.path=value` for the recipe. They may say on how many cards the config was used."""
    config, overrides = ForeignConfig(path), list(overrides)
    evaluates = config.take("do_eval", False)
    model, train = model_section(config), train_section(config, evaluates)
    layout = convert_layout(config, _asked_cluster(overrides), train["offload_optimizer"])
    values = {
        "version": RECIPE_VERSION,
        "name": path.stem,
        "output_dir": config.take("output_dir", f"runs/{path.stem}"),
        **({"cluster": layout.cluster} if layout.cluster else {}),
        "parallel": layout.parallel,
        "model": model,
        "data": data_section(config, evaluates),
        "train": layout.batch | train,
    }
    account_for_the_rest(config)
    document = _with_overrides(Document(f"{path}, converted", values), overrides)
    notes = [layout.batch_note, *config.notes, *_obstacles(validate(document))]
    heading = f"Converted from a config of {config.tool}. Input paths start at this file's folder. {layout.batch_note}"
    comment = textwrap.indent(textwrap.fill(heading, 116), "# ")
    return Conversion(f"{comment}\n{yaml.safe_dump(_plain(values), sort_keys=False, allow_unicode=True)}", notes)


def _with_overrides(document: Document, overrides: list[str]) -> Document:
    for override in overrides:
        document.override(override)
    if isinstance(cluster := document.values.get("cluster"), dict) and cluster.get("hosts"):
        cluster["hosts"] = read_hosts(cluster["hosts"], "command line")
    return document


def _asked_cluster(overrides: list[str]) -> Cluster:
    own = [each for each in overrides if each.startswith("cluster.")]
    return validate(_with_overrides(Document("command line", {"command": ["-"]}), own)).cluster


def _obstacles(recipe: Recipe) -> list[str]:
    """Check the recipe for P800 nodes, without its files."""
    cluster = recipe.cluster
    try:
        planning.check(recipe, resolve_shape(recipe, cluster.node_count, Cards(on_bus=1)), installed=False, files=False)
    except InputError as error:
        return [f"change the recipe before you run it: {error}"]
    return []


def _plain(value: Any) -> Any:
    """Give a value from the command line its type, unless it would then be written another way, as `1.10` would."""
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, Scalar):
        return typed if str(typed := infer_types(value)).lower() == value.lower() else str(value)
    return value
