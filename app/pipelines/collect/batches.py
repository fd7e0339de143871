"""Examples into `/predict` requests, and replies into samples."""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from statistics import fmean
from typing import Any

from ...data.examples import Example
from ...data.template import Template
from ...grading.grader import Grader
from ...store.sample import LabelSource, Sample
from .settings import CollectSettings

SAMPLES_PER_REQUEST = 32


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
        parameters["answers"] = [example.answer for example in batch]
    parameters["return_prompt_state"] = with_prompt_state
    render = Template(settings.prompt_template).fill if kind == "text" else settings.render
    return {"inputs": [render(example.question) for example in batch], "parameters": parameters}


def samples_of(
    batch: list[Example], reply: dict[str, Any], settings: CollectSettings, grader: Grader, id_ending: str = ""
) -> list[Sample]:
    samples, to_grade = [], []
    source: LabelSource = "made" if settings.make_examples else "feedback" if settings.traffic else "dataset"
    places = [(example, index) for example in batch for index in range(settings.samples_for(example))]
    for row, (example, index) in enumerate(places):
        is_text, logprobs = example.kind == "text", reply["logprobs"][row]
        given = example.question.text if is_text else example.answer
        sample = Sample(
            **({"fields": dict(example.question.fields) or None} if is_text else Sample.asking(example.question)),
            id=f"{example.id}/{index}" if settings.samples_for(example) > 1 else example.id + id_ending,
            item=example.id,
            group=example.group,
            text=reply["generated"][row] if given is None else given,
            answer_start=(reply["answer_start"][row] or None) if "answer_start" in reply else None,
            label=example.label,
            label_source=source if example.is_labelled else None,
            target=example.target,
            spans=example.spans,
            hit_cap=reply["hit_cap"][row],
            n_tokens=len(logprobs) if example.kind == "answer" else reply["n_tokens"][row],
            mean_logprob=fmean(logprobs) if logprobs else None,
            generated=example.kind == "generate",
            references=example.references,
            columns=example.columns or None,
        )
        if example.kind == "answer" and settings.every == 1 and "token_ends" in reply:
            sample.token_ends, sample.token_logprobs = reply["token_ends"][row], list(logprobs)
        samples.append(sample)
        if example.is_labelled:
            sample.vote = grader.key(sample.answer, sample.asked)
        else:
            to_grade.append(sample)
    grader.grade(to_grade)
    return samples


def _row_seed(job_seed: int, row: int) -> int:
    return int.from_bytes(hashlib.sha256(f"{job_seed} {row}".encode()).digest()[:6])
