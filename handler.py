"""What Hugging Face Inference Endpoints loads: by file path, and not always with this folder on `sys.path`."""

import sys
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent / "app" / "__init__.py"
if "lasttoken" not in sys.modules and _PACKAGE.exists():
    _spec = spec_from_file_location("lasttoken", _PACKAGE)
    sys.modules["lasttoken"] = module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["lasttoken"])

from lasttoken import EndpointHandler  # noqa: E402

__all__ = ["EndpointHandler"]
