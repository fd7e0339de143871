"""vLLM's worker, with a reader behind each forward."""

import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.model_executor.layers.logits_processor import LogitsProcessor
from vllm.model_executor.model_loader.utils import get_model_cls
from vllm.model_executor.models.interfaces import EagleModelMixin, supports_eagle3
from vllm.platforms import current_platform
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.outputs import AsyncModelRunnerOutput

from . import NAME
from .last_layer import finisher
from .layers import check_inner_states, inner_layers, offered_layers
from .reader import Gathered, StateReader
from .stops import Decode
from .weights import weight_samples, weights_digest, weights_folder

if current_platform.is_cpu():
    from vllm.v1.worker.cpu_worker import CPUWorker as StockWorker
else:
    from vllm.v1.worker.gpu_worker import Worker as StockWorker


class Worker(StockWorker):
    _reader: StateReader | None = None  # on the first rank alone: every rank has the same states
    _gathered: Gathered | None = None
    _loaded: dict[str, Any] | None = None

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        config = self.vllm_config
        _refuse_unreadable(config)
        depth = config.model_config.hf_text_config.num_hidden_layers
        inner = inner_layers(config.additional_config.get(NAME, []), depth)
        if inner:
            kind = get_model_cls(config.model_config)
            check_inner_states(config.model_config.architectures, kind, supports_eagle3(kind))
        super().load_model(*args, **kwargs)
        if inner:
            _return_inner_layers(self.model_runner, inner)
        model, width = self.model_runner.get_model(), config.model_config.get_hidden_size()
        processors = [module for module in model.modules() if isinstance(module, LogitsProcessor)]
        finish = finisher(model, processors, torch.ones(1, width, dtype=config.model_config.dtype, device=self.device))
        if get_tensor_model_parallel_rank() == 0:
            layers = offered_layers(inner, depth)
            self._reader = StateReader(layers, width, _decoder(config.model_config), finish, self.device)
            revision, self._samples = _identity(config)
            weights = sha256(b"".join(self._samples)).hexdigest() if self._samples else None
            self._loaded = {"instance": uuid.uuid4().hex, "layers": layers, "width": width}
            self._loaded |= {"revision": revision, "weights": weights}

    def lasttoken_loaded(self) -> dict[str, Any] | None:
        return self._loaded

    def lasttoken_weights(self, shape: list[Any]) -> str | None:
        if self._loaded is None:
            return None
        vocabulary = cached_tokenizer_from_config(self.vllm_config.model_config).get_vocab()
        return weights_digest(self._samples, shape, vocabulary)

    def lasttoken_prune(self, names: list[str]) -> None:
        if self._reader:
            self._reader.prune(set(names))

    def execute_model(self, scheduled: Any) -> Any:
        output = super().execute_model(scheduled)
        if self._reader:
            self._reader.admit(scheduled)
            if state := self.model_runner.execute_model_state:
                # The second model runner keeps its batch in the step's state, and the first in itself.
                batch = state.input_batch if hasattr(state, "input_batch") else self.model_runner.input_batch
                layers = [state.hidden_states, *(getattr(state, "aux_hidden_states", None) or ())]
                self._gathered = self._reader.gather(scheduled, batch.req_ids, layers)
        return output

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        with _seeds_left_alone(self.model_runner):
            output = super().sample_tokens(*args, **kwargs)
        gathered, self._gathered = self._gathered, None
        if gathered is None or self._reader is None:
            return output
        attach = partial(_attach_news, self._reader, gathered)
        return _Later(output, attach) if isinstance(output, AsyncModelRunnerOutput) else attach(output)


class _Later(AsyncModelRunnerOutput):
    def __init__(self, pending: Any, then: Callable[[Any], Any]) -> None:
        self._pending, self._then = pending, then

    def get_output(self) -> Any:
        return self._then(self._pending.get_output())

    def get_kv_connector_output(self) -> Any:
        return self._pending.get_kv_connector_output()


def _attach_news(reader: StateReader, gathered: Gathered, output: Any) -> Any:
    if news := reader.pick(gathered, dict(zip(output.req_ids, output.sampled_token_ids, strict=False))):
        output.pooler_output = [news]  # a field that generation leaves empty; our scheduler takes it off
    return output


@contextmanager
def _seeds_left_alone(runner: Any) -> Iterator[None]:
    """vLLM draws for a row that is still in its prompt, then winds its generator back. A CPU's raises instead."""
    generators = getattr(getattr(runner, "input_batch", None), "generators", {}) if current_platform.is_cpu() else {}
    idle = {row: generators.pop(row) for row in list(generators) if runner.discard_request_mask.np[row]}
    yield
    generators.update(idle)


def _refuse_unreadable(config: Any) -> None:
    parallel, model = config.parallel_config, config.model_config
    in_use = {
        "--speculative-config": config.speculative_config is not None,
        "--pipeline-parallel-size": parallel.pipeline_parallel_size > 1,
        "--prefill-context-parallel-size": parallel.prefill_context_parallel_size > 1,
        "--kv-sharing-fast-prefill": config.cache_config.kv_sharing_fast_prefill,
        "--skip-tokenizer-init": model.skip_tokenizer_init,
        "--logprobs-mode": model.logprobs_mode != "raw_logprobs",
        "a model that does not generate from left to right": (
            model.runner_type != "generate" or model.is_encoder_decoder or model.is_diffusion
        ),
    }
    for name in filter(in_use.get, in_use):
        raise ValueError(f"lasttoken-vllm does not support {name}")


def _return_inner_layers(runner: Any, layers: list[int]) -> None:
    """Through the outputs that vLLM keeps for EAGLE 3. Set before the first forward, they are part of its graphs."""
    runner.get_model().set_aux_hidden_state_layers(tuple(layers))
    runner.use_aux_hidden_state_outputs = True
    add = EagleModelMixin._maybe_add_hidden_state

    # With no residual yet, vLLM keeps the tensor itself, and the next layer's fused norm then adds to it in place.
    def add_a_copy(self: Any, kept: list[torch.Tensor], layer: int, hidden: torch.Tensor, residual: Any) -> Any:
        return add(self, kept, layer, hidden.clone() if residual is None and layer in layers else hidden, residual)

    EagleModelMixin._maybe_add_hidden_state = add_a_copy


def _decoder(model_config: Any) -> Decode:
    tokenizer = cached_tokenizer_from_config(model_config)
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        return partial(backend.decode, skip_special_tokens=False)
    return partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)


def _identity(config: Any) -> tuple[str | None, list[bytes]]:
    """The Hub's commit, and samples. Read at load, so that they describe the weights in memory whatever happens."""
    model, load = config.model_config, config.load_config
    folder = None if load.load_format == "dummy" else weights_folder(model.model, model.revision, load.download_dir)
    return folder.name if folder and folder != Path(model.model) else None, weight_samples(folder) if folder else []
