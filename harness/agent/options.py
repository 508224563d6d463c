"""The agent's command-line options that are not part of the recipe."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal


@dataclass(frozen=True)
class Options:
    mode: Literal["train", "preflight-only", "smoke"] = "train"
    skip_preflight: bool = False
    local_nodes: int = 0
    sysroot: Path | None = None
