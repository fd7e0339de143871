"""A verifier: how it scores a state, how its answers are asked for, and its file."""
