"""Gets a node ready to train: the model is here and whole, and the data is tokenised. Never imports Paddle."""
