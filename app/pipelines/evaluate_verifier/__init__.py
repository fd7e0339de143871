"""Verifiers side by side on any store of their model."""
