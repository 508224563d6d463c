"""A model's tokenizer and chat template. No code from the model's folder is run."""
