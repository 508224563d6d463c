"""The Paddle half of each model family. Its module has the family's name, and a function `train(job)`."""
