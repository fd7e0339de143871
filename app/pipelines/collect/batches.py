"""Examples into `/predict` requests, and replies into samples."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from statistics import fmean
from typing import Any

from ...data.examples import Example
from ...grading.grader import Grader
from ...store.states import Sample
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
    return {"inputs": [_input(example, settings) for example in batch], "parameters": parameters}


def samples_of(batch: list[Example], reply: dict[str, Any], settings: CollectSettings, id_ending: str) -> list[Sample]:
    samples, grader = [], Grader(settings.grading, settings.grading_function)
    places = [(example, index) for example in batch for index in range(sample_count(example, settings))]
    for row, (example, index) in enumerate(places):
        generated, logprobs = example.kind == "generate", reply["logprobs"][row]
        sample = Sample(
            id=f"{example.id}/{index}" if sample_count(example, settings) > 1 else example.id + id_ending,
            group=example.group,
            text=reply["generated"][row] if generated else example.text,
            label=example.label,
            target=example.target,
            hit_cap=reply["hit_cap"][row],
            n_tokens=len(logprobs) if example.kind == "answer" else reply["n_tokens"][row],
            mean_logprob=fmean(logprobs) if logprobs else None,
            question=example.question,
            prompt_digest=example.prompt_digest,
            generated=generated,
            references=example.references,
            choices=example.choices,
            columns=example.columns or None,
        )
        sample.vote = grader.vote(sample)
        if example.label is None and example.target is None:
            sample.label = grader.label(sample)
        samples.append(sample)
    return samples


def _input(example: Example, settings: CollectSettings) -> Any:
    return example.prompt if example.kind == "text" else settings.input_for(example.prompt, example.history)


def _row_seed(job_seed: int, row: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{job_seed} {row}".encode()).digest()[:6])
