"""Write YAML that PyYAML, kubectl and the recipe reader all parse in the same way."""

import re
from typing import Any

import yaml

# Their rules for unquoted words differ (`y`, `1e5`, `0o17`), so everything but simple words is quoted.
_PLAIN = re.compile(r"(?!(?i:y|n|yes|no|on|off|true|false|null)$)(--)?[A-Za-z/][\w./-]*", re.ASCII)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _represent_text(dumper: _Dumper, text: str) -> yaml.ScalarNode:
    as_block = text.endswith("\n") and text.replace("\n", "").isprintable()
    return dumper.represent_scalar(
        "tag:yaml.org,2002:str", text, "|" if as_block else None if _PLAIN.fullmatch(text) else '"'
    )


_Dumper.add_representer(str, _represent_text)


def to_yaml(*documents: Any) -> str:
    """Format the documents as YAML. The text is pure ASCII, so that the terminal's encoding does not matter."""
    return yaml.dump_all(documents, Dumper=_Dumper, sort_keys=False, width=2**30)
