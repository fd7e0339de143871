"""What lasttoken is told of the model, and of vLLM's load."""

import json
from hashlib import sha256
from importlib.metadata import version
from typing import Any

from vllm import SamplingParams
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict
from vllm.v1.metrics.prometheus import get_prometheus_registry

from . import PROTOCOL, __version__
from .versions import version_fault

_METRICS = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_used_tokens",
    "vllm:iteration_tokens_total_count": "steps",
    "vllm:generation_tokens_total": "batch_rows",  # a token for each row of a step, but for unfinished prefills
}


async def describe(engine: Any) -> dict[str, Any]:
    versions = {"protocol": PROTOCOL, "plugin_version": __version__, "vllm_version": version("vllm")}
    config, model = engine.vllm_config, engine.model_config
    if fault := version_fault():
        return versions | {"fault": fault}
    if __package__ not in str(config.parallel_config.worker_cls):
        return versions | {"fault": "it has the plugin's routes alone; start it with `lasttoken-vllm serve`"}
    loaded = (await engine.collective_rpc("lasttoken_loaded"))[0]
    vocabulary = sorted(cached_tokenizer_from_config(model).get_vocab().items())
    dtype, kv_dtype = str(model.dtype).removeprefix("torch."), config.cache_config.cache_dtype
    return {
        **versions,
        **loaded,
        "model": model.model,
        "config": get_hf_file_to_dict("config.json", model.hf_config_path or model.model, model.revision),
        "overrides": model.hf_overrides or {},
        "vocabulary": sha256(json.dumps(vocabulary).encode()).hexdigest(),
        "device": current_platform.device_type,
        "ranks": config.parallel_config.world_size_across_dp,
        "dtype": dtype,
        "kv_dtype": None if kv_dtype in ("auto", dtype) else kv_dtype,
        "quantization": model.quantization,
        "context": model.max_model_len - 1,  # the token drawn after a row's last needs a place too
        "block_tokens": config.cache_config.block_size,
        "kv_capacity_tokens": _kv_tokens(config) * config.parallel_config.data_parallel_size,
        "max_batch_tokens": config.scheduler_config.max_num_batched_tokens,
        "options": SamplingParams.__struct_fields__,
    }


def current_load(config: Any) -> dict[str, int]:
    """Over all of vLLM's callers, under the names of lasttoken's statistics."""
    totals = dict.fromkeys(_METRICS.values(), 0.0)
    for family in get_prometheus_registry().collect():
        for sample in family.samples:
            if sample.name in _METRICS:
                totals[_METRICS[sample.name]] += sample.value
    totals["kv_used_tokens"] *= _kv_tokens(config)
    return {name: round(value) for name, value in totals.items()}


def _kv_tokens(config: Any) -> int:
    return config.cache_config.kv_cache_size_tokens or 0
