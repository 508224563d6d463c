"""Checkpoint folders, and which one a job resumes from. The agent imports this, so it needs no NumPy."""

from harness.checkpoints.resume import Resume, agree, survey, with_damage

__all__ = ["Resume", "agree", "survey", "with_damage"]
