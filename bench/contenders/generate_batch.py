"""transformers' own continuous batching."""

from typing import ClassVar

from transformers import ContinuousBatchingConfig, GenerationConfig

from ..models import end_token_ids
from ..workloads import Workload
from .base import Output
from .scripts import TransformersContender, sampling_options

_CACHE_TOKENS = 32768  # holds any workload; left alone, the cache takes 60% of free memory


class GenerateBatch(TransformersContender):
    defaults: ClassVar = {"page_size": 32, "max_batch_tokens": 256, "max_requests_per_batch": 16}

    def run(self, workload: Workload) -> Output:
        generation = GenerationConfig(
            max_new_tokens=max(1, workload.max_new_tokens),
            num_return_sequences=workload.n,
            eos_token_id=-1 if workload.ignore_eos else end_token_ids(self.model),
            **sampling_options(workload),
        )
        blocks = _CACHE_TOKENS // self.settings["page_size"]
        batching = ContinuousBatchingConfig(num_blocks=blocks, seed=0, **self.settings)
        results = self.model.generate_batch(workload.prompts, generation, batching).values()  # with a new cache
        if errors := [result.error for result in results if result.error]:
            raise RuntimeError(errors[0])
        return Output([result.generated_tokens for result in results])
