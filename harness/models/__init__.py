"""What a model is and where it comes from, learnt without loading it."""
