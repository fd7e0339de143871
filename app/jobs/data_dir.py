"""One server to a data directory, and only one that it can write to."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryFile

from ..core.errors import Conflict, InvalidInput
from .confinement import JOBS_FOLDER


@contextmanager
def holding(data_dir: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    import fcntl  # not on Windows

    with ExitStack() as closing:
        try:
            (data_dir / JOBS_FOLDER).mkdir(parents=True, exist_ok=True)
            TemporaryFile(dir=data_dir).close()
            lock = closing.enter_context((data_dir / JOBS_FOLDER / "server.lock").open("a+"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            raise Conflict(
                f"Another server (process {lock.read(20) or 'unknown'}) is using the data directory {data_dir}. "
                "Stop it, or give this one its own with --data-dir"
            ) from None
        except OSError as error:
            raise InvalidInput(
                f"The data directory {data_dir} cannot be written to ({error.strerror}), and a server needs one that "
                "is not read-only. Choose another with --data-dir"
            ) from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        yield
