"""The Python client. It needs neither torch nor the model."""

from .client import Client
from .results import Result

__all__ = ["Client", "Result"]
