"""Watch the workers and their cards: progress, memory, stacks and the card test."""
