"""The one alias for a numpy array of any kind."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
