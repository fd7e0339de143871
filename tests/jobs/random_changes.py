"""`python -m tests.jobs.random_changes FOLDER SEED...`: random changes to a data directory, some ended by kill -9.

Each runs in a process of its own, as a server that has just started. The names collide on purpose.
"""

import os
import random
import signal
import sys
import traceback
from collections import Counter
from pathlib import Path

import numpy as np

from lasttoken import Settings, StateStore, relabel
from lasttoken.core.errors import InvalidInput
from lasttoken.jobs.supervisor import Supervisor
from lasttoken.jobs.table import JobTable
from lasttoken.jobs.worker import run_job
from lasttoken.store.states import is_store
from tests.jobs.killed_at_each_step import kill_before, open_library
from tests.support.stores import sample, write_store

STEPS = 90
FOLDERS = ["a", "b", "a/c", "b/d"]
FILES = ["notes.txt", "labels.csv", "rows.jsonl", "skipped.jsonl", "greedy/notes.txt", "deep/notes.txt"]
PARTS = {"manifest.json", "rows.jsonl", "layer_4.f32"}
STATES = np.arange(4.0).reshape(2, 2)
REFUSED = 3


def files_of(data):
    names = (path.relative_to(data) for path in data.rglob("*") if path.is_file())
    return {name: (data / name).read_bytes() for name in names if name.parts[0] != "jobs" and "/." not in f"/{name}"}


def parts_of(store):
    return {Path(store, inner, name) for inner in ("", "greedy") for name in PARTS}


def choose(chance, data, uploads):
    """An action's name, the action, and the files that it may change."""
    stores = [name for name in FOLDERS if is_store(data / name)]
    folder, store = chance.choice(FOLDERS), chance.choice(stores or FOLDERS)
    name, overwrite = Path(folder, chance.choice(FILES)), chance.random() < 0.7
    content = f"id,label\n0/Lima,{chance.randrange(2)}\n".encode() + b"\n" * chance.randrange(999)
    source = chance.choice(["seed", *stores])
    copying = {"store": source, "output": folder, "overwrite": overwrite}
    tables = sorted(str(each) for each in uploads if each.name == "labels.csv")
    copying |= {"labels_file": chance.choice(tables)} if tables else {"grading": "exact"}
    here = {key: data / value for key, value in copying.items() if key in ("store", "output", "labels_file")}
    jobs, doomed = active_jobs(data), chance.choice([name, *sorted(uploads)])

    def correct():
        library = open_library(data)
        library.correct(store, StateStore(data / store).identity, 1, None, chance.randrange(2))

    def work():
        table = JobTable(data / "jobs")
        table.change(jobs[-1].id, ["queued"], state="running")
        table.change(jobs[-1].id, ["running"], **run_job(jobs[-1].id, "", Settings(data_dir=data)))

    actions = [
        *[("upload", lambda: open_library(data).upload(str(name), [content[:5], content[5:]], 0, overwrite), {name})]
        * 4,
        *[("command", lambda: relabel(**copying | here), parts_of(folder))] * 2,
        ("submit", lambda: Supervisor(Settings(data_dir=data)).submit(relabel, copying), set()),
        ("correct", correct, {Path(store, "manifest.json")}),
        ("delete store", lambda: open_library(data).delete("stores", store), parts_of(store)),
        ("delete file", lambda: open_library(data).delete("files", str(doomed)), {doomed} & uploads),
        (
            "delete folder",
            lambda: open_library(data).delete("files", folder),
            {each for each in uploads if Path(folder) in each.parents},
        ),
        *([("job", work, parts_of(jobs[-1].settings["output"]))] * 2 if jobs else []),
    ]
    return chance.choice(actions)


def active_jobs(data):
    return JobTable(data / "jobs").newest(["queued", "running"])


def in_a_process(action, killed_at=None):
    if not (child := os.fork()):
        if killed_at is not None:
            kill_before(killed_at)
        try:
            action()
        except InvalidInput:
            os._exit(REFUSED)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return {0: "done", REFUSED: "refused", -signal.SIGKILL: "killed"}[
        os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    ]


def play(data, seed, seen):
    chance, uploads = random.Random(seed), set()
    samples = [sample(0, text, 1, references=["Lima"]) for text in ("Lima", "Quito")]
    for name in ("seed", "seed/greedy"):
        write_store(data / name, samples, {4: STATES})
    for step in range(STEPS):
        before, jobs = files_of(data), active_jobs(data)
        what, action, named = choose(chance, data, uploads)
        outcome = in_a_process(action, chance.randrange(2, 16) if chance.random() < 0.4 else None)
        seen[what, outcome] += 1
        listing = open_library(data).listing("", 0, 1000)
        after, where = files_of(data), f"seed {seed}, step {step}: {what} was {outcome}"

        changed = {name for name in before.keys() | after.keys() if before.get(name) != after.get(name)}
        allowed = (
            set()
            if outcome == "refused"
            else named
            if what in ("upload", "delete file", "delete folder")
            else named - uploads
        )
        assert changed <= allowed, f"{where}, and changed {changed - allowed}"
        if what == "upload":
            assert all(name not in before or name in uploads for name in changed), f"{where}, over a part"
            assert all(after[name].startswith(b"id,label\n0/Lima,") for name in changed), f"{where}, in part"
            uploads |= changed
        uploads &= after.keys()
        assert {Path(entry.name) for entry in listing.files} == uploads, (
            f"{where}, and the library hides or adds a file"
        )
        for entry in listing.stores:
            store = StateStore(data / entry.name)
            assert all(
                len(part.samples) == 2 and np.array_equal(part.hidden, STATES) for part in (store, store.greedy)
            ), where
        for job in jobs if what != "job" else []:
            inputs = {each for name in job.inputs for each in (Path(name), *parts_of(name))}
            assert not changed & inputs, f"{where}, and changed what job {job.id} reads"
        assert not list(data.rglob(".*")), f"{where}, and left {list(data.rglob('.*'))}"


if __name__ == "__main__":
    seen = Counter()
    for seed in sys.argv[2:]:
        play(Path(sys.argv[1], seed), int(seed), seen)
    print(sorted(seen.items()))
    assert len({what for what, outcome in seen if outcome == "done"}) == 8
    assert min(sum(count for (_, how), count in seen.items() if how == each) for each in ("killed", "refused")) > 10
