"""What depends on a thing, in sentences for the question before it is deleted."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ...core.errors import LasttokenError
from ...core.files import overlap
from ...review import certificates
from ...review.desk import Desk
from ...verifier.versions import FOLDER, Verifiers
from ..confinement import ConfinedPaths
from ..job import ACTIVE
from ..table import JobTable
from .entries import Shelf


def dependents_of(shelf: Shelf, path: Path, paths: ConfinedPaths, table: JobTable) -> list[str]:
    name = Path(paths.show(path))
    own = {
        "files": [],
        "stores": _trained_on(path, paths.data_dir),
        "verifiers": _served_by(path.name, paths.data_dir),
    }[shelf]
    return [*own, *_jobs(name, table)]


def _jobs(name: Path, table: JobTable) -> Iterator[str]:
    for job in map(table.checked, table.newest()):
        reads = any(overlap(name, Path(each)) for each in job.inputs or [])
        writes = any(overlap(name, Path(each)) for each in table.claims(job.id))
        who = f"Job {job.id} ({job.kind})"
        if job.state in ACTIVE and (reads or writes):
            yield f"{who} is {job.state}, and uses it."
        elif job.resumable and reads:
            yield f"{who} has stopped, and cannot be resumed without it."
        elif job.resumable and writes:
            yield f"{who} has stopped, and would start from the beginning if it were resumed."
        elif job.state == "succeeded" and not job.output_state and writes:
            yield f"{who} made it, and will have nothing to download."
        elif job.state == "succeeded" and not job.output_state and reads and job.outputs:
            yield f"{who} made {job.outputs[0]} from it. That stays, and cannot be made again."


def _trained_on(store: Path, data_dir: Path) -> Iterator[str]:
    """From the reports, since a command leaves no job."""
    for name in Verifiers(data_dir / FOLDER).names():
        with suppress(OSError, ValueError, KeyError, TypeError):  # a verifier need not have its report
            stores = json.loads((data_dir / FOLDER / name / "report.json").read_bytes())["data"]["stores"]
            if any(Path(each["name"]).name == store.name for each in stores):
                yield (
                    f"The verifier {name} was trained on a store of this name. "
                    "It goes on working, and cannot be trained or calibrated on it again."
                )


def _served_by(name: str, data_dir: Path) -> Iterator[str]:
    yield f"Every request that names the verifier {name} will fail."
    with suppress(LasttokenError):  # a damaged one can be deleted too
        if levels := ", ".join(f"{level:g}" for level in Desk(data_dir).levels_in_use(name)):
            yield f"Requests have lately asked it for the accuracy {levels}."
    if (count := len(Verifiers(data_dir / FOLDER).versions(name).numbers())) > 1:
        yield f"All its {count} versions go with it."
    if (data_dir / FOLDER / name / certificates.FILE).exists():
        yield "What its reviews certified goes with it, and has to be labelled again for another verifier."
