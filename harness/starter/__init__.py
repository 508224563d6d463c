"""Shipped recipes, and the small models that the demos train."""
