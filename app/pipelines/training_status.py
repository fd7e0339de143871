"""Carries a trainer's progress, losses and alerts to its job."""

from statistics import fmean

from ..training.loss_weights import Losses
from ..training.trainer import Callback, Trainer
from .context import Context

CURVE_POINTS = 100
_AVERAGED_STEPS = 20


def status_callback(context: Context) -> Callback:
    told_alerts: int | None = None

    def tell(trainer: Trainer, losses: Losses, step: int) -> None:
        nonlocal told_alerts
        is_due = step % trainer.config.log_every_n_steps == 0 or step == trainer.total_steps
        if trainer.is_main and (is_due or told_alerts != len(trainer.alerts)):
            told_alerts = len(trainer.alerts)
            context.progress(step, trainer.total_steps, "steps")
            context.status(
                network=trainer.config.output_dir and trainer.config.output_dir.name,
                step=step,
                losses=losses,
                loss_weights=dict(trainer.loss_weights),
                validation=trainer.evaluations[-1] if trainer.evaluations else None,
                alerts=list(trainer.alerts),
                curves=_curves(trainer),
            )

    return tell


def _curves(trainer: Trainer) -> dict[str, list[Losses]]:
    """The run so far, resumes included, at a size and a cost that do not grow with it."""
    train = []
    for step in _spread(trainer.step):
        recent = trainer.history[max(step - _AVERAGED_STEPS, 0) : step]
        train.append({"step": step} | {term: fmean(losses[term] for losses in recent) for term in recent[-1]})
    validation = [trainer.evaluations[number - 1] for number in _spread(len(trainer.evaluations))]
    return {"train": train, "validation": validation}


def _spread(count: int) -> list[int]:
    """Evenly spaced numbers from 1 to `count`, the last included."""
    return sorted(range(count, 0, -(count // CURVE_POINTS + 1)))
