"""Evaluation harnesses that keep the state and the cap flag."""
