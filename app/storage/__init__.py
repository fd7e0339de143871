"""Readers and on-disk formats."""
