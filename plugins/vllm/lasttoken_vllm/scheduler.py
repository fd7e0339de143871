"""vLLM's scheduler, which ends a row one step after its last token and sends its states along."""

from typing import Any

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler

from . import NAME
from .reader import News


class _Ending(Scheduler):
    def update_from_output(self, scheduled: Any, output: Any) -> Any:
        if not output.pooler_output:
            return super().update_from_output(scheduled, output)
        by_request: News = output.pooler_output[0]
        output.pooler_output = None
        for name, news in by_request.items():
            if request := self.requests.get(name):
                if "length" in news:
                    request.max_tokens = news.pop("length") + 1
                if "end" in news:
                    news["end"]["preemptions"] = request.num_preemptions
        replies = super().update_from_output(scheduled, output)
        for reply in (reply for to_client in replies.values() for reply in to_client.outputs):
            if news := by_request.get(reply.request_id):
                reply.kv_transfer_params = (reply.kv_transfer_params or {}) | {NAME: news}
        return replies


class _AsyncEnding(_Ending, AsyncScheduler):
    pass


def scheduler(*args: Any, vllm_config: Any, **kwargs: Any) -> Any:
    """Stands in for a class, since vLLM settles only at start whether it schedules a step ahead."""
    kind = _AsyncEnding if vllm_config.scheduler_config.async_scheduling else _Ending
    return kind(*args, vllm_config=vllm_config, **kwargs)
