"""LoRA's targets by the names that PEFT uses, and the fused projections that the engine has in their place."""

from netprobe.support.errors import nearest_hint

PARTS = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "o_proj": ("o_proj",),
    "up_gate_proj": ("gate_proj", "up_proj"),
    "down_proj": ("down_proj",),
}
_EVERYTHING = ("all", "all-linear")
_FUSED = {name: fused for fused, parts in PARTS.items() for name in (fused, *parts)}


def as_names(value: object) -> object:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def fused_targets(names: list[str]) -> list[str]:
    """Return the engine's projections for these names. Raise ValueError for a choice that it cannot make."""
    if set(names) <= set(PARTS):
        return list(map(str, names))
    if unknown := [name for name in names if name not in (*_FUSED, *_EVERYTHING)]:
        hint = nearest_hint(unknown[0], list(_FUSED)) or f"; use all, or some of {', '.join(_FUSED)}"
        raise ValueError(f"{unknown[0][:40]!r} cannot get an adapter{hint}")
    if any(name in _EVERYTHING for name in names):
        return list(PARTS)
    targets = [fused for fused in PARTS if fused in map(_FUSED.get, names)]
    for fused in targets:
        if fused not in names and (missing := [part for part in PARTS[fused] if part not in names]):
            raise ValueError(
                f"{', '.join(PARTS[fused])} are one matrix in this model, and share an adapter. "
                f"Add {' and '.join(missing)}, or write {fused}"
            )
    return targets
