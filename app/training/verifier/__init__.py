"""The verifier: a small head that reads a state and gives the probability that its answer is right."""
