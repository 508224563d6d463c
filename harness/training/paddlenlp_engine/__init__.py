"""Sequence classification, on PaddleNLP's Trainer."""
