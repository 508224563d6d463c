"""The kinds of training. Each is one `Objective`, in a module of its own.

The agent imports this package, so importing it loads no NumPy, no tokenizer and no Paddle. The objectives get what they
need of those as arguments.
"""

from harness.objectives.classify import CLASSIFY
from harness.objectives.objective import Objective
from harness.objectives.sft import SFT
from harness.recipe.schema import Recipe

__all__ = ["Objective", "objective_of"]


def objective_of(recipe: Recipe, engine: str) -> Objective:
    """Return the objective of a recipe whose model needs this engine."""
    return CLASSIFY if engine == "paddlenlp" else SFT
