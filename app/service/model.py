"""Opens the model that the settings name, on the engine that they ask for."""

from dataclasses import dataclass, fields, replace

from transformers.utils import logging as transformers_logging

from ..core.errors import LasttokenError, LoadFailed, one_line
from ..core.settings import Settings
from ..engine.local.build import EngineOptions, build_engine
from ..engine.protocol import Engine
from ..model.hardware import limit_threads
from ..model.identity import fingerprint, weight_samples
from ..model.loading import Checkpoint, ModelSource
from ..model.text import TextCodec, load_tokenizer


@dataclass(frozen=True)
class ServedModel:
    engine: Engine
    codec: TextCodec
    fingerprint: str
    revision: str | None


def open_model(settings: Settings) -> ServedModel:
    transformers_logging.disable_progress_bar()
    limit_threads(settings.threads)
    if settings.vllm_url:
        from .vllm_model import open_on_vllm  # an exported handler has no httpx

        return ServedModel(*open_on_vllm(settings.vllm_url, settings))
    loading = settings.model_dump(include={field.name for field in fields(ModelSource)})
    checkpoint = Checkpoint(ModelSource(settings.model, **loading))
    tokenizer = load_tokenizer(*checkpoint.tokenizer_source, settings.trust_remote_code)
    options = EngineOptions(**settings.model_dump(include={field.name for field in fields(EngineOptions)}))
    if options.kernels == "auto" and not settings.compiled:
        options = replace(options, kernels="torch")
    try:
        codec = TextCodec(
            tokenizer, checkpoint.end_tokens(), checkpoint.config.get_text_config(decoder=True).vocab_size
        )
        engine = build_engine(checkpoint.load, options, codec)
    except LasttokenError:
        raise
    except Exception as error:
        raise LoadFailed(f"Cannot run the model {settings.model}: {one_line(error)}") from error
    samples = weight_samples(checkpoint.folder) + ([checkpoint.adapter.digest()] if checkpoint.adapter else [])
    identity = fingerprint(samples, checkpoint.config, tokenizer.get_vocab(), settings.quantize)
    return ServedModel(engine, codec, identity, checkpoint.revision)
