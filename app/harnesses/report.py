"""Each metric three ways: overall, among finished answers, and the share that was cut off."""

from statistics import fmean
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

Json = dict[str, Any]


def three_ways(results: Json, loaded: Json, cut_off: dict[str, set[int]]) -> list[Json]:
    """`cut_off` holds, per task, the documents with an answer that hit the cap."""
    finished, documents = {}, {}
    for name, task in loaded["tasks"].items():
        logged = results["samples"][name]
        documents[name] = len({record["doc_id"] for record in logged})
        kept = [record for record in logged if record["doc_id"] not in cut_off[name]]
        scores = _aggregate(task, kept) if cut_off[name] else _scores(results["results"][name])
        finished[name] = {**scores, "sample_len": documents[name] - len(cut_off[name])}
    members = {name: [name] for name in loaded["tasks"]}
    some_finished = {name: scores for name, scores in finished.items() if scores["sample_len"]}
    for name, group in loaded["groups"].items():
        members[name] = [task.task_name for task in group.get_all_tasks()]
        finished[name] = group.aggregate(some_finished)

    rows = []
    for name, tasks in members.items():
        total = sum(documents[task] for task in tasks)
        for key, overall in _scores(results["results"].get(name, {})).items():
            metric, filter_name = key.split(",", 1)
            stderr = results["results"][name].get(f"{metric}_stderr,{filter_name}")
            rows.append(
                {
                    "task": name,
                    "filter": filter_name,
                    "metric": metric,
                    "documents": total,
                    "overall": overall,
                    "stderr": None if isinstance(stderr, str) else stderr,
                    "finished": finished[name].get(key),
                    "cut_off": sum(len(cut_off[task]) for task in tasks) / total,
                }
            )
    return rows


def as_table(report: Json) -> str:
    names = ("task", "filter", "metric", "documents", "overall", "stderr", "finished", "cut_off")
    table = Table(*(name.replace("_", " ") for name in names), box=None, pad_edge=False)
    for row in report["metrics"]:
        table.add_row(*(Text(_shown(row[name])) for name in names))
    console = Console(width=240)
    with console.capture() as captured:
        console.print(table)
    return captured.get()


def _scores(task_results: Json) -> Json:
    return {key: value for key, value in task_results.items() if "," in key and "_stderr," not in key}


def _aggregate(task: Any, logged: list[Json]) -> Json:
    columns: dict[tuple[str, str], list[Any]] = {}
    for record in logged:
        for metric in record["metrics"]:
            columns.setdefault((metric, record["filter"]), []).append(record[metric])
    functions = task.aggregation()
    return {",".join(key): functions.get(key[0], fmean)(values) for key, values in columns.items()}


def _shown(value: Any) -> str:
    return "-" if value is None else f"{value:.4f}" if isinstance(value, float) else str(value)
