"""Llama 2 and 3, and other models of that architecture, such as SmolLM2."""

from collections.abc import Iterator
from dataclasses import replace

from harness.models.families.decoder import DECODER
from harness.models.families.family import Config
from harness.protocol.job import Shape
from harness.recipe.schema import Recipe

_ONLY_VALUE = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "attention_dropout": 0,
    "use_sliding_window": False,
    "dual_chunk_attention_config": None,
    "partial_rotary_factor": 1,
    "rope_interleaved": False,
    "apply_rope_fusion": False,
}
"""Each of these changes what the model computes, and only this value of it is implemented."""
_ROPE_TYPES = ("default", "linear", "llama3", "yarn")


def _unimplemented(recipe: Recipe, shape: Shape, config: Config) -> Iterator[str]:
    assert recipe.model
    overrides = recipe.model.config

    def refuse(key: str, fault: str) -> str:
        place = f"model.config.{key}" if key in overrides else f"model.path: {key} in config.json"
        return f"{place}: {fault}. Run your own script for this model, with `command`"

    for key, only in _ONLY_VALUE.items():
        if config.get(key, only) != only:
            yield refuse(key, f"it is {config[key]!r}, and only {only!r} is implemented")
    if others := set(config.get("layer_types", ())) - {"full_attention"}:
        yield refuse("layer_types", f"{min(others)} is not implemented")
    for key in ("rope_parameters", "rope_scaling"):
        rope = config.get(key, {})
        if not isinstance(rope, dict) or rope.get("type", rope.get("rope_type", "default")) not in _ROPE_TYPES:
            yield refuse(key, f"it is {rope!r}, and only the types {', '.join(_ROPE_TYPES)} are implemented")
        elif rope.get("partial_rotary_factor", 1) != 1:
            yield refuse(key, "a partial_rotary_factor is not implemented")


FAMILY = replace(
    DECODER,
    name="llama",
    title="Llama",
    model_type="llama",
    defaults={"rms_norm_eps": 1e-6, "tie_word_embeddings": False, "max_position_embeddings": 2048, "rope_theta": 1e4},
    problems=(*DECODER.problems, _unimplemented),
)
