"""Training decoders, on paddleformers' Trainer."""
