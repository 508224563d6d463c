"""`python -m harness.recipe.reference FOLDER` writes the recipe's reference and its JSON Schema, from the code."""

import ast
import inspect
import itertools
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness.recipe.fields import Section
from harness.recipe.mistakes import sections_in
from harness.recipe.schema import Recipe

_INTRODUCTION = """\
# Recipe

<!-- Written by `make docs` from harness/recipe/. -->

Only `model.path` and `data.train`, or `command`, are required. Any key can be given on the command line as
`key.path=value`. Times are seconds. Input paths in the file are relative to the file; `output_dir` and paths on the
command line, to the working directory. A key's type decides what its text means:
`1e-5` is a number, `off` a word.

For completion in an editor, start the file with `# yaml-language-server: $schema=PATH/docs/recipe.schema.json`.
"""
_SHORT_FORMS: dict[tuple[str, str], dict[str, Any]] = {
    ("Recipe", "command"): {"type": "string"},
    ("Recipe", "env"): {"type": "object", "additionalProperties": {"type": ["string", "number", "boolean", "null"]}},
    ("Cluster", "hosts"): {"type": "string"},
    ("Monitor", "notify"): {"type": "string"},
    ("Network", "rdma_nics"): {"type": "string"},
    ("Network", "ignore"): {"type": "string"},
    **{("Data", key): {"type": ["string", "array", "object"]} for key in ("train", "eval")},
}
"""What the loader also accepts, and converts before pydantic sees it."""


def json_schema() -> dict[str, Any]:
    schema = Recipe.model_json_schema()
    for section in _sections(Recipe):
        properties = (schema if section is Recipe else schema["$defs"][section.__name__])["properties"]
        for key, meaning in _meanings(section).items():
            properties[key]["description"] = meaning
    for (name, key), short in _SHORT_FORMS.items():
        properties = (schema if name == "Recipe" else schema["$defs"][name])["properties"]
        properties[key] = {"description": properties[key].get("description", ""), "anyOf": [properties[key], short]}
    return schema


def markdown() -> str:
    """A docstring's links start from docs/, where the schema is. The page is one folder deeper."""
    return "\n".join([_INTRODUCTION, *_tables(Recipe, "")]).replace("](", "](../")


def _sections(section: type[Section]) -> Iterator[type[Section]]:
    yield section
    for field in section.model_fields.values():
        for inner in sections_in(field.annotation):
            yield from _sections(inner)


def _meanings(section: type[Section]) -> dict[str, str]:
    """The attributes' docstrings. Pydantic could read them, but would do so at every start of an agent."""
    [definition] = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(field.target): inspect.cleandoc(ast.literal_eval(text.value))
        for field, text in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


def _tables(section: type[Section], prefix: str) -> Iterator[str]:
    schema, meanings = section.model_json_schema()["properties"], _meanings(section)
    yield f"## {prefix.rstrip('.') or 'Top level'}\n\n{_one_line(section.__doc__)}\n"
    yield "| Key | Default | Meaning |\n|---|---|---|"
    for name, field in section.model_fields.items():
        if name not in meanings:  # a section, which has its own table
            continue
        default = "required" if field.is_required() else f"`{_as_yaml(field.get_default(call_default_factory=True))}`"
        choices = (
            " One of " + ", ".join(f"`{word}`" for word in schema[name]["enum"]) + "." if "enum" in schema[name] else ""
        )
        yield f"| `{prefix}{name}` | {default} | {_one_line(meanings[name])}{choices} |"
    yield ""
    for name, field in section.model_fields.items():
        for inner in dict.fromkeys(sections_in(field.annotation)):
            yield from _tables(inner, f"{prefix}{name}.")


def _as_yaml(value: Any) -> str:
    return (
        value if isinstance(value, str) and value else json.dumps(value, default=lambda section: section.model_dump())
    )


def _one_line(text: str | None) -> str:
    return " ".join((text or "").split()).replace("|", "\\|")


def files() -> dict[str, str]:
    return {"reference/recipe.md": markdown(), "recipe.schema.json": json.dumps(json_schema(), indent=1) + "\n"}


if __name__ == "__main__":
    for file_name, content in files().items():
        Path(sys.argv[1], file_name).write_text(content, encoding="utf-8")
