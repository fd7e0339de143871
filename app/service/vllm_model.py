"""Opens the model that a vLLM server has loaded. Only its config and tokenizer are read on this side."""

import json
from contextlib import ExitStack
from dataclasses import fields
from hashlib import sha256
from typing import Any

from ..core.errors import LoadFailed
from ..core.settings import Settings
from ..engine.local.build import EngineOptions
from ..engine.vllm.description import Description
from ..engine.vllm.engine import VllmEngine
from ..engine.vllm.link import Link
from ..model.identity import fingerprint, shape_of
from ..model.loading import Checkpoint, ModelSource
from ..model.text import TextCodec, load_tokenizer

_FOR_OUR_OWN_ENGINE = {each.name for kind in (ModelSource, EngineOptions) for each in fields(kind)} | {"replicas"}
_FOR_BOTH = {"revision", "dtype", "trust_remote_code"}
_ADVICE = {
    "quantize": "give vLLM a quantized checkpoint",
    "adapter": "merge it into the model, and serve that",
    "replicas": "use vLLM's --data-parallel-size",
}
_INCIDENTAL = {"transformers_version", "_name_or_path", "dtype", "torch_dtype"}  # of a config.json


def open_on_vllm(url: str, settings: Settings) -> tuple[VllmEngine, TextCodec, str, str | None]:
    """The engine, the codec, the fingerprint and the revision."""
    for name in sorted((_FOR_OUR_OWN_ENGINE - _FOR_BOTH) & Settings.model_fields.keys()):
        if getattr(settings, name) != Settings.model_fields[name].default:
            advice = _ADVICE.get(name, "give vLLM's own option to `lasttoken-vllm serve`")
            raise LoadFailed(f"{name} does not apply with vllm_url: {advice}")
    with ExitStack() as on_failure:
        link = Link(url, settings.vllm_api_key.get_secret_value() if settings.vllm_api_key else None)
        on_failure.callback(link.close)
        vllm = link.wait_for_description(settings.vllm_wait_seconds)
        _adopt(settings, vllm)
        checkpoint, tokenizer = _our_copy(settings, vllm)
        vocabulary = checkpoint.config.get_text_config(decoder=True).vocab_size
        codec = TextCodec(tokenizer, checkpoint.end_tokens(), vocabulary, checkpoint.config.model_type)
        weights = link.start(link.weights_digest(shape_of(checkpoint.config), vllm.instance)).result()
        identity = fingerprint(weights, checkpoint.config, checkpoint.folder, codec)
        engine = VllmEngine(link, vllm, codec)
        on_failure.pop_all()
    return engine, codec, identity, vllm.revision


def _adopt(settings: Settings, vllm: Description) -> None:
    """Unless a model is named, the settings come to name vLLM's, for every job and route that reads them."""
    if settings.dtype not in ("auto", vllm.dtype):
        raise LoadFailed(f"dtype is {settings.dtype}, and vLLM runs in {vllm.dtype}; leave it out, or change vLLM's")
    if settings.awaits_model:
        settings.model = vllm.model
    if settings.model == vllm.model:
        settings.revision = settings.revision or vllm.revision
    if not vllm.weights:
        raise LoadFailed(f"Cannot identify the model: vLLM has no model*.safetensors of {vllm.model} on its disk")


def _our_copy(settings: Settings, vllm: Description) -> tuple[Checkpoint, Any]:
    """Checks that our files are vLLM's, and applies its `--hf-overrides` to our config."""
    try:
        source = ModelSource(settings.model, settings.revision, trust_remote_code=settings.trust_remote_code)
        checkpoint = Checkpoint(source)
    except LoadFailed as error:
        raise LoadFailed(f"{error}. Set model to a copy of the config and tokenizer of vLLM's model") from None
    if checkpoint.adapter:
        raise LoadFailed(f"The model {settings.model} is an adapter, which vllm_url cannot take: {_ADVICE['adapter']}")
    if vllm.revision and settings.model == vllm.model and checkpoint.revision != vllm.revision:
        raise LoadFailed(f"revision is {settings.revision}, and vLLM has loaded {vllm.revision}; leave it out")
    tokenizer = load_tokenizer(*checkpoint.tokenizer_source, settings.trust_remote_code)
    advice = f"those of vLLM's model, {vllm.model}; leave model out, or name a copy of that one"
    if sha256(json.dumps(sorted(tokenizer.get_vocab().items())).encode()).hexdigest() != vllm.vocabulary:
        raise LoadFailed(f"The tokenizer here has other tokens than {advice}")
    ours, theirs = json.loads((checkpoint.folder / "config.json").read_bytes()), vllm.config or {}
    if differing := sorted(name for name in {*ours, *theirs} - _INCIDENTAL if ours.get(name) != theirs.get(name)):
        raise LoadFailed(f"The config here has other values for {', '.join(differing[:5])} than {advice}")
    _override(checkpoint.config, vllm.overrides)
    return checkpoint, tokenizer


def _override(config: Any, overrides: dict[str, Any]) -> None:
    for name, value in overrides.items():
        if name in config.sub_configs:
            _override(getattr(config, name), value)
        else:
            setattr(config, name, value)
