"""Benchmarks. Run `python -m bench --help` from the repository root."""
