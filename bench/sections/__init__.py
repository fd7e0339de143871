"""Measurements beside the five workloads. Each module has `measure(inputs)`, which yields records."""
