"""Checkpoint folders, and which one a job resumes from. The agent imports this, so it needs no NumPy."""
