"""Preflight for multi-node jobs."""
