"""Opens the model that the settings name, on the engine that they ask for."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields
from typing import Any

from ..core.errors import LasttokenError, LoadFailed, one_line
from ..core.settings import Settings
from ..core.system import rare_collections
from ..engine.protocol import Engine

with rare_collections():
    import transformers

    from ..engine.local.build import EngineOptions, build_engine
    from ..engine.local.remembered import Stored
    from ..model.hardware import limit_threads
    from ..model.identity import fingerprint, shape_of, weight_samples, weights_digest
    from ..model.loading import Checkpoint, ModelSource
    from ..model.notes import Notes
    from ..model.text import TextCodec, load_tokenizer


@dataclass(frozen=True)
class ServedModel:
    engine: Engine
    codec: TextCodec
    fingerprint: str
    revision: str | None


@dataclass(frozen=True)
class _Known:
    """What follows from a model's config, which takes a second to load."""

    tokenizer_kind: str
    end_tokens: list[int]
    vocabulary: int
    model_type: str
    fingerprint: str
    files: list[str]  # in the model's folder, which had all that the tokenizer reads


@rare_collections()
def open_model(settings: Settings) -> ServedModel:
    transformers.logging.disable_progress_bar()
    limit_threads(settings.threads)
    if settings.vllm_url:
        from .vllm_model import open_on_vllm  # an exported handler has no httpx

        return ServedModel(*open_on_vllm(settings.vllm_url, settings))
    source = ModelSource(settings.model, **_chosen(settings, ModelSource))
    options = EngineOptions(**_chosen(settings, EngineOptions))
    try:
        return _open_here(source, options)
    except LasttokenError:
        raise
    except Exception as error:
        raise LoadFailed(f"Cannot run the model {settings.model}: {one_line(error)}") from error


def weights_in_folder(settings: Settings) -> str | None:
    """The first part of its fingerprint, without loading it."""
    try:
        checkpoint = Checkpoint(ModelSource(settings.model, **_chosen(settings, ModelSource)))
        return _weights(checkpoint, load_tokenizer(*checkpoint.tokenizer_source, settings.trust_remote_code))
    except Exception:  # loading it will name the cause
        return None


def _weights(checkpoint: Checkpoint, tokenizer: Any) -> str:
    samples = weight_samples(checkpoint.folder) + ([checkpoint.adapter.digest()] if checkpoint.adapter else [])
    return weights_digest(samples, shape_of(checkpoint.config), tokenizer.get_vocab())


def _chosen(settings: Settings, kind: Any) -> dict[str, Any]:
    return settings.model_dump(include={field.name for field in fields(kind)})


def _open_here(source: ModelSource, options: EngineOptions) -> ServedModel:
    checkpoint, notes = Checkpoint(source), None
    if checkpoint.device == "cpu" and not (checkpoint.adapter or source.trust_remote_code):
        subject = checkpoint.folder.resolve(), source.dtype, options.runner, options.kernels, options.quantize
        notes = Notes(subject, checkpoint.version)
    stored = Stored(checkpoint.tensors, notes) if notes else None
    if (known := notes and notes.read("config", [_Known])) and known.files == _files(checkpoint):
        with ThreadPoolExecutor(1) as beside:
            loading = beside.submit(_known_codec, known, checkpoint)
            engine = build_engine(checkpoint.load, options, loading.result, stored)
        return ServedModel(engine, loading.result(), known.fingerprint, checkpoint.revision)

    vocabulary, end_tokens = checkpoint.config.get_text_config(decoder=True).vocab_size, checkpoint.end_tokens()
    tokenizer = load_tokenizer(*checkpoint.tokenizer_source, source.trust_remote_code)
    codec = TextCodec(tokenizer, end_tokens, vocabulary, model_type := checkpoint.config.model_type)
    engine = build_engine(checkpoint.load, options, lambda: codec, stored)
    weights = _weights(checkpoint, tokenizer)
    identity = fingerprint(weights, checkpoint.config, checkpoint.folder, codec, options.quantize)
    if notes and _loads_by_name(tokenizer, checkpoint):
        kind = type(tokenizer).__name__
        notes.write("config", _Known(kind, end_tokens, vocabulary, model_type, identity, _files(checkpoint)))
    return ServedModel(engine, codec, identity, checkpoint.revision)


def _files(checkpoint: Checkpoint) -> list[str]:
    return sorted(path.name for path in checkpoint.folder.iterdir() if path.is_file())


def _known_codec(known: _Known, checkpoint: Checkpoint) -> TextCodec:
    tokenizer = _tokenizer_of_kind(known.tokenizer_kind, checkpoint)
    return TextCodec(tokenizer, known.end_tokens, known.vocabulary, known.model_type)


def _tokenizer_of_kind(kind: str, checkpoint: Checkpoint) -> Any:
    return getattr(transformers, kind).from_pretrained(checkpoint.folder)


def _loads_by_name(tokenizer: Any, checkpoint: Checkpoint) -> bool:
    """Whether its class alone gives the same tokenizer: `AutoTokenizer` mends some on the way."""
    try:
        again = _tokenizer_of_kind(type(tokenizer).__name__, checkpoint)
        described = [(t.backend_tokenizer.to_str(), t.chat_template, t.special_tokens_map) for t in (tokenizer, again)]
    except Exception:
        return False
    return described[0] == described[1]
