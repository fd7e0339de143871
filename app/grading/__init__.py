"""Whether an answer is right, and whether two answers are the same."""
