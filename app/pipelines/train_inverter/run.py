from ...inverter.fitting import fit_inverter
from ..context import Context, JobResult
from ..training_status import status_callback
from .settings import TrainInverterSettings


def run(settings: TrainInverterSettings, context: Context) -> JobResult:
    summary = fit_inverter(settings, status_callback(context), context.resume, context.settings.trust_remote_code)
    return JobResult([settings.output], summary) if summary else JobResult([])
