"""Opens the model that the settings name, on the engine that they ask for."""

from dataclasses import dataclass

from transformers.utils import logging as transformers_logging

from ..engine.local.build import EngineOptions, build_engine
from ..engine.protocol import Engine
from ..errors import LasttokenError, LoadFailed, one_line
from ..model.identity import fingerprint, weight_samples
from ..model.loading import Checkpoint, ModelSource
from ..model.text import TextCodec, load_tokenizer
from ..settings import Settings


@dataclass(frozen=True)
class ServedModel:
    engine: Engine
    codec: TextCodec
    fingerprint: str
    revision: str | None


def open_model(settings: Settings) -> ServedModel:
    transformers_logging.disable_progress_bar()
    checkpoint = Checkpoint(
        ModelSource(settings.model, settings.revision, settings.dtype, settings.device, settings.trust_remote_code)
    )
    tokenizer = load_tokenizer(settings.model, settings.revision, settings.trust_remote_code)
    options = EngineOptions(
        settings.runner, settings.compiled, settings.kv_cache_mb, settings.max_batch_tokens, settings.max_batch_rows
    )
    try:
        codec = TextCodec(
            tokenizer, checkpoint.end_tokens(), checkpoint.config.get_text_config(decoder=True).vocab_size
        )
        engine = build_engine(checkpoint.load, options, codec)
    except LasttokenError:
        raise
    except Exception as error:
        raise LoadFailed(f"Cannot run the model {settings.model}: {one_line(error)}") from error
    identity = fingerprint(weight_samples(checkpoint.folder), checkpoint.config, tokenizer.get_vocab())
    return ServedModel(engine, codec, identity, checkpoint.revision)
