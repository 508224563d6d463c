"""A run's folder: where each file is, and reading and writing those that the agents own."""
