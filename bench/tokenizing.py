"""`lasttoken tokenize` beside a plain `tokenizer.encode` loop and datatrove, on one corpus in one run.

pip install datatrove
python -m bench.tokenizing --books FOLDER_OF_TXT_FILES
"""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np
import typer

from lasttoken.core.settings import DEFAULT_MODEL
from lasttoken.corpus.documents import DELIMITER

from .machine import cores, describe_machine
from .memory import PeakRss

DOCUMENT_BYTES = 4000
DATATROVE = """
import sys
from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

source, target, tokenizer, eos_token, tasks = sys.argv[1:]
writer = DocumentTokenizer(target, tokenizer, eos_token=eos_token, shuffle_documents=False, batch_size=1000)
LocalPipelineExecutor(
    [JsonlReader(source), writer], tasks=int(tasks), logging_dir=target + "-logs", start_method="fork"
).run()
"""


class Run(NamedTuple):
    seconds: float
    peak_bytes: int | None
    sha256: str
    """Of all the ids, with an end token after each document."""


def cut_documents(books: Path) -> Iterator[str]:
    for book in sorted(books.glob("*.txt")):
        document = ""
        for paragraph in book.read_text(encoding="utf-8-sig").split("\n\n"):
            document += paragraph + "\n\n"
            if len(document.encode()) >= DOCUMENT_BYTES:
                yield document.strip()
                document = ""
        if document.strip():
            yield document.strip()


def repeated(documents: list[str], megabytes: int) -> Iterator[str]:
    size = 0
    for document in cycle(documents):
        if size >= megabytes * 1e6:
            return
        size += len(document.encode())
        yield document


def digest(files: list[Path]) -> str:
    total = hashlib.sha256()
    for file in files:
        total.update(file.read_bytes())
    return total.hexdigest()


def timed(command: list[object], **environment: str) -> tuple[float, int]:
    """From the process's start to its end, imports included."""
    with tempfile.TemporaryFile() as log:
        began = time.perf_counter()
        process = subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=log, stderr=log)
        with PeakRss(process.pid) as peak:
            process.wait()
        seconds = time.perf_counter() - began
        if process.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return seconds, peak.bytes


def run_lasttoken(documents: list[str], separator: str, model: str, folder: Path) -> Run:
    (folder / "corpus.txt").write_text(separator.join(documents), encoding="utf-8")
    command = [sys.executable, "-m", "lasttoken", "tokenize", "--input-file", folder / "corpus.txt"]
    # datatrove writes no begin token, and the ids are compared.
    command += ["--model-id", model, "--format", "packed", "--bos-token", "", "--output-prefix", folder / "data"]
    return Run(*timed([*command, "--overwrite"]), digest([folder / "data.ids"]))


def run_datatrove(documents: list[str], tokenizer, tasks: int, folder: Path) -> Run:
    """One task lets the tokenizers library use every core; several are processes, each with a file of its own."""
    source, target = folder / f"jsonl-{tasks}", folder / f"datatrove-{tasks}"
    source.mkdir()
    for task, numbers in enumerate(np.array_split(range(len(documents)), tasks)):
        rows = (json.dumps({"text": documents[number]}) + "\n" for number in numbers)
        (source / f"{task:03}.jsonl").write_text("".join(rows))
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    command = [sys.executable, "-c", DATATROVE, source, target, folder / "tokenizer.json", tokenizer.eos_token, tasks]
    return Run(*timed(command, TOKENIZERS_PARALLELISM=str(tasks == 1)), digest(sorted(target.glob("*.ds"))))


def run_loop(documents: list[str], tokenizer) -> Run:
    """Only the `encode` calls are timed: no import, reading or writing."""
    seconds, total = 0.0, hashlib.sha256()
    for document in documents:
        began = time.perf_counter()
        ids = tokenizer.encode(document, add_special_tokens=False, verbose=False)
        seconds += time.perf_counter() - began
        total.update(np.array([*ids, tokenizer.eos_token_id], "<u2" if len(tokenizer) <= 2**16 else "<u4"))
    return Run(seconds, None, total.hexdigest())


def main(
    books: Annotated[Path, typer.Option(help="A folder of .txt files.", exists=True, file_okay=False)],
    megabytes: Annotated[int, typer.Option(min=10)] = 200,
    model: str = DEFAULT_MODEL,
) -> None:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    distinct = list(cut_documents(books))
    documents, tenth = list(repeated(distinct, megabytes)), list(repeated(distinct, megabytes // 10))
    print(f"{describe_machine()}\n{model}, {len(documents):,} documents\n")
    print("| Contender | MB | Seconds | MB/s | Against the loop | Peak RSS, MB | Same ids as the loop |")
    print("| --- | --- | --- | --- | --- | --- | --- |")
    loop = run_loop(documents, tokenizer)

    def show(name: str, run: Run, size: int = megabytes, is_comparable: bool = True) -> None:
        ratio = f"{loop.seconds / run.seconds:.1f}x" if size == megabytes else ""
        memory = f"{run.peak_bytes / 1e6:.0f}" if run.peak_bytes else ""
        same = ("yes" if run.sha256 == loop.sha256 else "NO") if is_comparable else ""
        print(f"| {name} | {size} | {run.seconds:.1f} | {size / run.seconds:.1f} | {ratio} | {memory} | {same} |")

    show("`tokenizer.encode` loop", loop, is_comparable=False)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for tasks in sorted({1, cores()}):
            show(f"datatrove, tasks={tasks}", run_datatrove(documents, tokenizer, tasks, folder))
        show("lasttoken", run_lasttoken(documents, DELIMITER, model, folder))
        show("lasttoken", run_lasttoken(tenth, DELIMITER, model, folder), megabytes // 10, False)
        show("lasttoken, no delimiter", run_lasttoken(documents, "\n\n", model, folder), megabytes, False)
        show("lasttoken, no delimiter", run_lasttoken(tenth, "\n\n", model, folder), megabytes // 10, False)


if __name__ == "__main__":
    typer.run(main)
