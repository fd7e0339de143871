"""Carries a trainer's progress, losses and alerts to its job."""

from ..training.loss_weights import Losses
from ..training.trainer import Callback, Trainer
from .context import Context


def status_callback(context: Context) -> Callback:
    told_alerts: int | None = None

    def tell(trainer: Trainer, losses: Losses, step: int) -> None:
        nonlocal told_alerts
        is_due = step % trainer.config.log_every_n_steps == 0 or step == trainer.total_steps
        if trainer.is_main and (is_due or told_alerts != len(trainer.alerts)):
            told_alerts = len(trainer.alerts)
            context.progress(step, trainer.total_steps, "steps")
            context.status(
                step=step,
                losses=losses,
                loss_weights=dict(trainer.loss_weights),
                validation=trainer.evaluations[-1] if trainer.evaluations else None,
                alerts=list(trainer.alerts),
            )

    return tell
