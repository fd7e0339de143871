"""One server to a data directory, and only one that it can write to."""

import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile

from filelock import lock_descriptor

from ..core.errors import Conflict, InvalidInput
from ..core.files import make_folder, open_private
from ..pipelines.ownership.owners import JOBS_FOLDER


@contextmanager
def holding(data_dir: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    with ExitStack() as closing:
        try:
            make_folder(data_dir / JOBS_FOLDER)
            TemporaryFile(dir=data_dir).close()
            lock = closing.enter_context(open_private(data_dir / JOBS_FOLDER / "server.lock", "a+b"))
            is_ours = lock_descriptor(lock.fileno(), blocking=False)
        except OSError as error:
            raise InvalidInput(
                f"The data directory {data_dir} cannot be written to ({error.strerror}), and a server needs one that "
                "is not read-only. Choose another with --data-dir"
            ) from None
        if not is_ours:
            lock.seek(0)
            raise Conflict(
                f"Another server (process {lock.read(20).decode() or 'unknown'}) is using the data directory "
                f"{data_dir}. Stop it, or give this one its own with --data-dir"
            )
        lock.truncate(0)
        with suppress(OSError):  # on a full disk, the server is how room is made
            os.write(lock.fileno(), b"%d" % os.getpid())
        for folder in (data_dir, data_dir / JOBS_FOLDER):
            _close_to_others(folder)
        yield


def _close_to_others(folder: Path) -> None:
    """Access that was given to a group alone stays, and so does a folder that is meant for all, like /tmp."""
    mode = stat.S_IMODE(folder.stat().st_mode)
    if mode & stat.S_IRWXO and not mode & stat.S_ISVTX:
        with suppress(OSError):  # it is another user's
            folder.chmod(mode & ~(stat.S_IRWXG | stat.S_IRWXO))
