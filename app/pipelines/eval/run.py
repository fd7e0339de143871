from ...harnesses.evaluation import evaluate_tasks
from ...harnesses.tasks import Tasks
from ..context import Context, JobResult
from ..replies import keeping_replies
from .settings import EvalSettings


def run(settings: EvalSettings, context: Context) -> JobResult:
    tasks = Tasks(settings)
    with keeping_replies(settings.output, context, context.predict) as predict:
        report = evaluate_tasks(settings, tasks, context.predictor, predict, context.progress)
    if count := report["truncated_prompts"]:
        context.warn(f"{count} prompts lost their start to fit the context")
    return JobResult(
        [settings.output], {name: report[name] for name in ("metrics", "labelled_by", "truncated_prompts")}
    )
