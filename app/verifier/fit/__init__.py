"""Fitting a verifier's scorers to stored states."""
