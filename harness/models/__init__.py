"""Fetch models, and read their configs, tokenizers and weight files without Paddle."""
