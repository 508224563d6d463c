"""The kinds of training. Each is one `Objective`, in a module of its own.

The agent imports this package, so importing it loads no NumPy, no tokenizer and no Paddle. The objectives get what they
need of those as arguments.
"""

from harness.models.families import ModelFamily
from harness.objectives.classify import CLASSIFY
from harness.objectives.dpo import DPO
from harness.objectives.objective import Objective
from harness.objectives.pretrain import PRETRAIN
from harness.objectives.sft import SFT
from harness.recipe.schema import Recipe
from harness.recipe.training import Dpo, Train

__all__ = ["Objective", "objective_of", "unused_settings"]

_BY_NAME = {objective.name: objective for objective in (SFT, DPO, PRETRAIN)}


def objective_of(recipe: Recipe, family: ModelFamily) -> Objective:
    return CLASSIFY if family.classifies else _BY_NAME[recipe.train.objective]


def unused_settings(train: Train) -> list[str]:
    """Return a warning if the recipe has settings of an objective that it does not train."""
    if train.dpo != Dpo() and train.objective != DPO.name:
        return [f"train.dpo does nothing while train.objective is {train.objective}. Set train.objective to dpo."]
    return []
