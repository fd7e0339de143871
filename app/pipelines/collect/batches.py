"""Examples into `/predict` requests, and replies into samples."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from statistics import fmean
from typing import Any

from ...storage.states import Sample
from ...verifiers.forms import after_reasoning, normal_form
from .examples import Example
from .grading import is_right
from .settings import CollectSettings

SAMPLES_PER_REQUEST = 32


def sample_count(example: Example, settings: CollectSettings) -> int:
    return settings.n if example.kind == "generate" else 1


def in_batches(examples: Iterable[Example], settings: CollectSettings) -> Iterator[list[Example]]:
    for kind, run in groupby(examples, lambda example: example.kind):
        size = max(1, SAMPLES_PER_REQUEST // settings.n) if kind == "generate" else SAMPLES_PER_REQUEST
        while batch := list(islice(run, size)):
            yield batch


def request(batch: list[Example], settings: CollectSettings, with_prompt_state: bool) -> dict[str, Any]:
    kind = batch[0].kind
    parameters = settings.parameters("generate" if kind == "generate" else "embed")
    if kind == "generate":
        parameters["seed"] = [_row_seed(settings.seed, example.number) for example in batch]
    elif kind == "answer":
        parameters["answers"] = [example.text for example in batch]
    parameters["return_prompt_state"] = with_prompt_state
    inputs = [example.prompt if kind == "text" else settings.input_for(example.prompt) for example in batch]
    return {"inputs": inputs, "parameters": parameters}


def samples_of(batch: list[Example], reply: dict[str, Any], settings: CollectSettings) -> list[Sample]:
    samples = []
    places = [(example, index) for example in batch for index in range(sample_count(example, settings))]
    for row, (example, index) in enumerate(places):
        generated, logprobs = example.kind == "generate", reply["logprobs"][row]
        text = reply["generated"][row] if generated else example.text
        answer = normal_form(after_reasoning(text), settings.grading)
        samples.append(
            Sample(
                id=f"{example.id}/{index}" if sample_count(example, settings) > 1 else example.id,
                group=example.group,
                text=text,
                label=int(is_right(answer, example.references, settings.grading)) if generated else example.label,
                hit_cap=reply["hit_cap"][row],
                n_tokens=len(logprobs) if example.kind == "answer" else reply["n_tokens"][row],
                mean_logprob=fmean(logprobs) if logprobs else None,
                question=example.question,
                vote=answer,
                generated=generated,
            )
        )
    return samples


def _row_seed(job_seed: int, row: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{job_seed} {row}".encode()).digest()[:6])
