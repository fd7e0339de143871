"""What the operating system gives this process: a container's share of it, where there is one."""

import ctypes
import gc
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath

from .errors import InvalidInput

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
# An idle OpenMP thread spins for milliseconds by default, on a core that its own team may be waiting for.
_BRIEF_SPINS = {"GOMP_SPINCOUNT": "5000", "KMP_BLOCKTIME": "1"}
_paused = threading.Event()  # garbage collection, and by us


def usable_cores() -> int:
    """Those that the process may run on, or as many as its CPU quota pays for."""
    from joblib import cpu_count

    return cpu_count()


def memory_limit() -> int | None:
    files = (folder / name for folder in _memory_cgroups() for name in ("memory.max", "memory.limit_in_bytes"))
    return min((int(word) for file in files for word in _words(file) if word.isdigit()), default=None)


def prepare_threads(threads: int | None = None) -> None:
    """For the libraries that load after this, here and in child processes. What the operator has set stays."""
    if "OMP_WAIT_POLICY" not in os.environ:
        for name, value in _BRIEF_SPINS.items():
            os.environ.setdefault(name, value)
    if threads:
        os.environ.update(OMP_NUM_THREADS=str(threads), RAYON_NUM_THREADS=str(threads))
    elif "OMP_NUM_THREADS" not in os.environ and usable_cores() < _allowed_cores():
        from threadpoolctl import threadpool_limits

        os.environ["OMP_NUM_THREADS"] = str(usable_cores())
        threadpool_limits(usable_cores(), "blas")  # counting the cores has loaded numpy's


@contextmanager
def rare_collections() -> Iterator[None]:
    """Imports make a million lasting objects, and Python would spend a second looking for garbage among them."""
    if was_enabled := gc.isenabled():
        gc.disable()
        _paused.set()
    try:
        yield
    finally:
        if was_enabled:  # or an outer one is still open, or the program wants none
            resume_collections()
            gc.unfreeze()  # into the oldest generation, unexamined


def resume_collections() -> None:
    """Inside `rare_collections`, before work that makes garbage. What is there by now is not looked at."""
    if _paused.is_set():
        _paused.clear()
        gc.freeze()
        gc.enable()


def return_free_memory() -> None:
    """glibc keeps what a thread has freed for that thread alone, so the peaks of several would add up."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)


def require_posix(what: str) -> None:
    try:
        import fcntl  # noqa: F401
    except ImportError:
        raise InvalidInput(
            f"{what} needs Linux or macOS. On Windows, use WSL 2 or the container; lasttoken.Client works as it is"
        ) from None


def describe_ending(code: int) -> str:
    """Of a child process, from its return code."""
    if code == -signal.SIGKILL:
        return "was killed by SIGKILL, as happens when memory runs out"
    return f"was ended by signal {-code}" if code < 0 else f"exited with code {code}: see the log"


def _allowed_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _memory_cgroups() -> Iterator[Path]:
    """The process's group and all above it, in versions 1 and 2. A container sees its own group as the top one."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                top, group = _CGROUPS / (controllers and "memory"), PurePosixPath(name.lstrip("/"))
                yield from (top / each for each in (group, *group.parents))


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []
