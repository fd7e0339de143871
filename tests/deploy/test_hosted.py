"""The handler's process and environment, around a model that is only an echo. test_export.py has a real one."""

import os
import shutil
import signal
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import lasttoken
from lasttoken.core import errors
from lasttoken.deploy.hosted import HostedHandler

ECHO = """
import os, threading
from importlib import metadata, util
from ..core.errors import TooLarge, Unavailable

class EndpointHandler:
    def __init__(self, path):
        if path == "unreadable":
            raise OSError("no weights here")
        self.pair = threading.Barrier(2, timeout=60)

    def __call__(self, body):
        if body == "too large":
            raise TooLarge("over the limit", "inputs")
        if body == "stop the engine":
            raise Unavailable("The engine has stopped")
        if body == "pid":
            return os.getpid()
        if isinstance(body, int):
            os.kill(os.getpid(), body)
        if body == "meet":
            return self.pair.wait()
        return {"torch": metadata.version("torch"), "sees_the_host": bool(util.find_spec("numpy"))}
"""


@pytest.fixture
def handler_class(tmp_path, monkeypatch):
    """It needs a torch that the host lacks, and that pip finds only in a local folder."""
    package = shutil.copytree(Path(lasttoken.__file__).parent, tmp_path / "lasttoken")
    (package / "deploy" / "endpoint.py").write_text(ECHO)
    with zipfile.ZipFile(tmp_path / "torch-0.1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("torch-0.1.dist-info/METADATA", "Metadata-Version: 2.1\nName: torch\nVersion: 0.1\n")
        wheel.writestr("torch-0.1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("torch-0.1.dist-info/RECORD", "")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    with tempfile.TemporaryDirectory() as temporary:
        monkeypatch.setattr(tempfile, "tempdir", temporary)
        yield type("Handler", (HostedHandler,), {"FOLDER": tmp_path, "REQUIREMENTS": ["torch==0.1"]})
        assert os.listdir(temporary) == []  # noqa: PTH208


def test_the_worker_has_its_own_packages_takes_calls_at_once_and_comes_back_after_a_kill(handler_class):
    handler = handler_class("model")
    assert handler({}) == {"torch": "0.1", "sees_the_host": False}
    with ThreadPoolExecutor(2) as pool:
        assert sorted(pool.map(handler, ["meet", "meet"])) == [0, 1]
    with pytest.raises(errors.TooLarge, match=r"^inputs: over the limit$"):
        handler("too large")
    with pytest.raises(errors.Unavailable, match="SIGKILL"):
        handler(int(signal.SIGKILL))
    before = handler("pid")
    with pytest.raises(errors.Unavailable, match="engine has stopped"):
        handler("stop the engine")
    assert handler("pid") != before
    handler.close()
    with pytest.raises(errors.Unavailable, match="closed"):
        handler({})


@pytest.mark.parametrize(
    ("needs", "cause"), [("torch==0.2", "(?s)Cannot install.*torch==0.2"), ("torch==0.1", "no weights")]
)
def test_a_failed_start_says_why(handler_class, needs, cause):
    handler_class.REQUIREMENTS = [needs]
    with pytest.raises(errors.LoadFailed, match=cause):
        handler_class("unreadable")
