"""Turns lm-eval's scores, which are per document, into labels, which are per answer."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import numpy as np
from lm_eval.api.instance import Instance
from lm_eval.api.task import Task

from ..store.states import Sample
from .recording import Answer

Logged = dict[str, Any]  # lm-eval's record of one document under one filter
_WINS, _LOSES = (0.0, True), (-1e4, False)


@dataclass(frozen=True)
class Graded:
    request: Instance
    repeat: int
    answer: Answer
    scores: dict[str, Any]  # what the document scores with this as its answer
    vote: str | None = None

    def sample(self, metric: str | None) -> Sample:
        request, answer = self.request, self.answer
        group = f"{request.task_name}/{request.doc_id}"
        score = self.scores.get(metric or "")
        return Sample(
            id=f"{group}/{request.idx}/{self.repeat}",
            group=group,
            text=answer.text,
            label=None if score is None else 1 if score else 0,
            hit_cap=1 if answer.hit_cap else 0,
            n_tokens=answer.n_tokens,
            mean_logprob=answer.logprob / answer.n_tokens if answer.n_tokens else None,
            question=None if request.request_type == "loglikelihood_rolling" else request.args[0],
            vote=self.vote,
        )


def filter_names(task: Task) -> list[str]:
    return [ensemble.name for ensemble in task._filters]


def grade(
    task: Task, logged: list[Logged], filter_name: str, answers_to: Callable[[Instance], list[Answer]]
) -> list[Graded]:
    """Every answer of a finished task, by document."""
    by_document = defaultdict(list)
    for request in task.instances:
        by_document[request.doc_id].append(request)
    graded = []
    for record in (record for record in logged if record["filter"] == filter_name):
        requests = sorted(by_document[record["doc_id"]], key=lambda request: request.idx)
        scores = {metric: record[metric] for metric in record["metrics"]}
        if task.OUTPUT_TYPE == "multiple_choice":
            graded += _choices(task, requests, answers_to)
            continue
        # A document's score is a request's own only where no other request of that kind has a share in it.
        deciding = [request for request in requests if request.request_type == task.OUTPUT_TYPE]
        for request in requests:
            for repeat, answer in enumerate(answers_to(request)):
                own, result = scores, request.filtered_resps[filter_name]
                if len(deciding) > 1 or request.request_type != task.OUTPUT_TYPE:
                    own = {}
                elif request.repeats > 1:
                    result = _filtered_alone(task, request, repeat, filter_name)
                    own = task.process_results(request.doc, [result]) if len(requests) == 1 else {}
                graded.append(Graded(request, repeat, answer, own, result if isinstance(result, str) else None))
    return graded


def label_metric(task: Task, graded: list[Graded], wanted: str | None) -> str | None:
    """`wanted` if it can label this task, or else the first metric that is always 0 (wrong) or 1 (right)."""
    values = defaultdict(list)
    for each in graded:
        for metric, value in each.scores.items():
            values[metric].append(value)
    usable = [
        metric
        for metric, column in values.items()
        if task.higher_is_better().get(metric) is not False
        and all(isinstance(value, Real | np.bool_) and value in (0, 1) for value in column)
    ]
    return wanted if wanted in usable else next(iter(usable), None)


def _choices(task: Task, requests: list[Instance], answers_to: Callable[[Instance], list[Answer]]) -> list[Graded]:
    """A choice is scored as if the model had picked it."""
    # Mutual information asks about every choice once more, without the question.
    choices = requests[: len(requests) // 2] if "acc_mutual_info" in task.aggregation() else requests
    graded = []
    for choice in choices:
        scores = task.process_results(choice.doc, [_WINS if other is choice else _LOSES for other in requests])
        graded.append(Graded(choice, 0, answers_to(choice)[0], scores, vote=str(choice.idx)))
    return graded


def _filtered_alone(task: Task, request: Instance, repeat: int, filter_name: str) -> Any:
    """What the filter makes of a request whose repeats all gave this one answer."""
    alone = replace(request, resps=[request.resps[repeat]] * request.repeats, filtered_resps={})
    task._filters[filter_names(task).index(filter_name)].apply([alone])
    return alone.filtered_resps[filter_name]
