"""Runs lm-eval, and saves a state store, the samples and a report."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_eval.evaluator import simple_evaluate
from lm_eval.utils import handle_non_serializable

from ..client.connection import Body
from ..client.predictor import Predictor
from ..core.errors import InvalidInput, LasttokenError, one_line
from ..core.files import atomic_write, make_folder, write_manifest
from ..store.writer import StoreWriter
from .labels import filter_names, grade, label_metric
from .lm_eval_model import OnProgress, RecordingLM
from .options import FORMAT, REPORT, SAMPLES, VERSION, EvalOptions
from .recording import Spool
from .report import three_ways
from .tasks import Tasks

_ROWS_PER_WRITE = 1024


def evaluate_tasks(
    settings: EvalOptions, tasks: Tasks, model: Predictor, predict: Callable[[Body], Body], progress: OnProgress
) -> dict[str, Any]:
    """`predict` stands in for the model's own. An earlier output stays whole until the scores are in."""
    with _scratch_file(settings.output) as scratch:
        spool = Spool(scratch)
        lm = RecordingLM(model, predict, settings, spool, progress)
        results = _run_lm_eval(settings, tasks, lm)
        labelled_by = _write_store(settings, tasks, results["samples"], lm, spool)

    logged = results["samples"]
    with atomic_write(settings.output / SAMPLES) as file:
        for name, records in logged.items():
            file.writelines(f"{_to_json({'task': name, **record})}\n".encode() for record in records)
    cut_off = {name: {record["doc_id"] for record in logged[name] if any(record["hit_cap"])} for name in logged}
    report = {
        "metrics": three_ways(results, tasks.loaded, cut_off),
        "labelled_by": labelled_by,
        "truncated_prompts": lm.truncated_prompts,
        "model": {name: lm.info[name] for name in ("model", "fingerprint", "dtype")},
        "settings": settings.stored(),
        "lm_eval": {key: value for key, value in results.items() if key != "samples"},
    }
    report = json.loads(_to_json(report), parse_constant=lambda _: None)  # NaN and infinity are not JSON
    write_manifest(settings.output / REPORT, FORMAT, VERSION, report)
    return report


def _run_lm_eval(settings: EvalOptions, tasks: Tasks, lm: RecordingLM) -> dict[str, Any]:
    try:
        return simple_evaluate(
            model=lm,
            tasks=settings.tasks,
            task_manager=tasks,
            num_fewshot=settings.num_fewshot,
            limit=settings.limit,
            apply_chat_template=settings.apply_chat_template,
            system_instruction=settings.system_instruction,
            gen_kwargs=settings.gen_kwargs or None,
            confirm_run_unsafe_code=settings.confirm_run_unsafe_code,
            torch_random_seed=None,  # setting it would import torch, and the engine has its own streams
        )
    except LasttokenError:
        raise
    except Exception as error:
        unbuilt = [name for name, task in tasks.loaded["tasks"].items() if not getattr(task, "instances", None)]
        if not unbuilt:
            raise
        raise InvalidInput(
            f"Cannot build the prompts of {unbuilt[0]}: {one_line(error)}. "
            "Does each document have the task's fields, and are there enough for num_fewshot?"
        ) from None


def _write_store(
    settings: EvalOptions, tasks: Tasks, logged: dict[str, Any], lm: RecordingLM, spool: Spool
) -> dict[str, str | None]:
    """Also gives each logged record its `rows` in the store and their `hit_cap`. Returns what labelled each task."""
    wanted_metric, _, wanted_filter = (settings.label or "").partition(",")
    labelled_by = {}
    with StoreWriter(settings.output, settings.stored()) as store:
        for name, task in tasks.loaded["tasks"].items():
            filter_name = wanted_filter if wanted_filter in filter_names(task) else filter_names(task)[0]
            graded = grade(task, logged[name], filter_name, lm.answers_to)
            metric = label_metric(task, graded, wanted_metric)
            labelled_by[name] = metric and f"{metric},{filter_name}"
            flags: dict[int, dict[int, int]] = defaultdict(dict)
            for row, each in enumerate(graded, store.manifest.rows):
                flags[each.request.doc_id][row] = int(each.answer.hit_cap)
            for record in logged[name]:
                record |= {"rows": list(flags[record["doc_id"]]), "hit_cap": list(flags[record["doc_id"]].values())}
            for start in range(0, len(graded), _ROWS_PER_WRITE):
                part = graded[start : start + _ROWS_PER_WRITE]
                store.append([each.sample(metric) for each in part], spool.states([each.answer.slot for each in part]))
        store.commit(complete=True)
    return labelled_by


def _scratch_file(folder: Path) -> Any:
    try:
        make_folder(folder)
        return tempfile.TemporaryFile(dir=folder)
    except OSError as error:
        raise InvalidInput(f"Cannot write to {folder}: {error.strerror}") from None


def _to_json(value: Any) -> str:
    return json.dumps(value, default=handle_non_serializable)
