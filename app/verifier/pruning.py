"""Moved to answer/pruning.py. Goes once the service has switched."""

from ..answer.pruning import NONE_FINISHED, Pruning

__all__ = ["NONE_FINISHED", "Pruning"]
