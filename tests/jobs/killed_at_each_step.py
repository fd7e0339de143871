"""`python killed_at_each_step.py DATA ACTION...` leaves DATA-ACTION-0, -1, ..., as kill -9 left them.

Each is killed one change to the disk later than the one before, and the last is not killed.
"""

import os
import shutil
import signal
import sys
from itertools import count
from pathlib import Path

import lasttoken.pipelines.relabel.run  # noqa: F401 (so that no child imports it again)
from lasttoken import Settings, relabel
from lasttoken.jobs.confinement import ConfinedPaths
from lasttoken.jobs.library.changes import Library
from lasttoken.jobs.supervisor import Supervisor

CHANGES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.link", "ctypes.dlopen", "sqlite3.connect"}


def open_library(data):
    settings = Settings(data_dir=data)
    return Library(ConfinedPaths(settings), Supervisor(settings).table)


def relabel_in_place(data):
    store = data / "store"
    relabel(store=store, output=store, grading="exact", overwrite=True, data_dir=data)


def kill_before(step):
    steps = count()

    def watch(event, arguments):
        is_change = event in CHANGES or (event == "open" and arguments[2] & os.O_WRONLY)
        if is_change and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def main(source, action):
    for step in count():
        data = Path(shutil.copytree(source, f"{source}-{action}-{step}"))
        library = open_library(data) if action == "delete" else None
        if not (child := os.fork()):
            kill_before(step)
            library.delete("stores", "store") if library else relabel_in_place(data)
            os._exit(0)
        if (status := os.waitpid(child, 0)[1]) != signal.SIGKILL:
            return status


if __name__ == "__main__":
    sys.exit(any(main(sys.argv[1], action) for action in sys.argv[2:]))
