"""Shipped recipes, and the small models that the demos train. All of it works on a bare install."""

from harness.examples.shipped import init, names

__all__ = ["init", "names"]
