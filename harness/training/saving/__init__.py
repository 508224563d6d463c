"""Saving checkpoints: when training waits for a save, the copy in host memory, and the commit."""
