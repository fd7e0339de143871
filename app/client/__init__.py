"""The Python client. It needs neither torch nor the model."""

from .client import Client
from .results import Result, decode_states

__all__ = ["Client", "Result", "decode_states"]
