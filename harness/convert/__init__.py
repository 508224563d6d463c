"""`python -m harness convert`: turn a config of ERNIEKit or PaddleFormers into a recipe."""

from harness.convert.recipe_text import Conversion, convert

__all__ = ["Conversion", "convert"]
