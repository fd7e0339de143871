"""Kernels for x86 CPUs, compiled by numba on first use and cached on disk. README.md has the memory layouts.

Each row's result is computed in the same order whatever else is in the batch.
"""
