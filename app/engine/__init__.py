"""Continuous batching of sequences over one model."""
