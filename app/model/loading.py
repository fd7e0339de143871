"""Loading a checkpoint as it is."""

import json
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import transformers  # which imports each of its names on first use
from torch import Tensor
from transformers.utils import cached_file
from transformers.utils.hub import cached_files

from ..core.errors import LoadFailed, one_line
from .adapter import CONFIG as ADAPTER_CONFIG
from .adapter import Adapter, find
from .hardware import card_for, check_fit, fastest_cpu_dtype, usable_device
from .weights import mapped_tensors, widened_on_use

_TOWERS = {"vision_tower", "vision_model", "visual", "audio_tower"}  # of a multimodal wrapper; text never reaches them


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    trust_remote_code: bool = False
    adapter: str | None = None
    cpu_offload: bool = False


class Checkpoint:
    """A model's files, found but not yet read into memory."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        try:
            self.adapter = Adapter(source.adapter) if source.adapter else None
            if find(source.name, ADAPTER_CONFIG, source.revision):
                self._source = source = self._take_adapter(source)
            self.folder = Path(cached_file(source.name, "config.json", revision=source.revision)).parent
            # Every other file comes from that commit, though the branch may move meanwhile.
            self._source = source = replace(source, revision=self.revision)
            self._where = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
        except Exception as error:
            raise self._failure(error) from error

    @cached_property
    def config(self) -> Any:
        try:
            return transformers.AutoConfig.from_pretrained(self._source.name, **self._where)
        except Exception as error:
            raise self._failure(error) from error

    @property
    def version(self) -> Any:
        """Changes with any of its files."""
        if self.revision:
            return self.revision
        templates = self.folder.glob("additional_chat_templates/*")
        files = {path: path.stat() for path in (*self.folder.iterdir(), *templates) if path.is_file()}
        return sorted((path.name, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in files.items())

    @property
    def device(self) -> str:
        return usable_device(self._source.device)

    @property
    def tokenizer_source(self) -> tuple[str, str | None]:
        """A name and a revision. An adapter may bring its own tokenizer and template."""
        holder = self.adapter if self.adapter and self.adapter.has_tokenizer() else self._source
        return holder.name, holder.revision

    @property
    def revision(self) -> str | None:
        """The Hub commit; a folder has none."""
        return None if Path(self._source.name).is_dir() else self.folder.name

    def end_tokens(self) -> list[int]:
        """Those of the generation config, where there is one, and else those of the config."""
        has_own = (self.folder / "generation_config.json").exists()
        config = transformers.GenerationConfig.from_pretrained(self.folder) if has_own else None
        for holder in (config, self.config, self.config.get_text_config(decoder=True)):
            if (ids := getattr(holder, "eos_token_id", None)) is not None:
                return [ids] if isinstance(ids, int) else list(ids)
        return []

    def tensors(self) -> dict[str, Tensor]:
        """As they are stored, and not yet read. None, unless they are in safetensors files of the usual names."""
        name, revision = self._source.name, self._source.revision
        if "transformers_weights" in json.loads((self.folder / "config.json").read_bytes()):
            return {}
        if whole := find(name, "model.safetensors", revision):
            return mapped_tensors([whole])
        if not (index := find(name, "model.safetensors.index.json", revision)):
            return {}
        shards = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        return mapped_tensors(map(Path, cached_files(name, shards, revision=revision) or []))

    def load(self) -> Any:
        device, config = self.device, self._text_only_config()
        quantized = getattr(self.config, "quantization_config", None) is not None
        dtype: Any = "auto" if self._source.dtype == "auto" else getattr(torch, self._source.dtype)
        options = {"config": config, "device_map": device, "output_loading_info": True}
        try:
            tensors = {}
            if device == "auto" and torch.cuda.device_count() > 1:  # on several, it could have no CUDA graphs
                options["device_map"] = card_for(self._weight_bytes(dtype, quantized)) or device
            if device == "cpu" and not quantized:
                dtype = fastest_cpu_dtype() if dtype == "auto" else dtype
                outline = self._outline()
                stays_narrow = self.config.dtype == torch.bfloat16 and not (
                    self.adapter or self._source.trust_remote_code
                )
                check_fit(outline.num_parameters() * (torch.bfloat16 if stays_narrow else dtype).itemsize)
                tensors = {} if self._source.trust_remote_code else self.tensors()
            if tensors:
                if dtype == torch.float32 and not self.adapter:
                    tensors = {name: widened_on_use(tensor) for name, tensor in tensors.items()}
                options |= {"config": outline.config, "state_dict": tensors}
                model, report = type(outline).from_pretrained(None, dtype=dtype, **options)
            else:
                model, report = self._auto_class().from_pretrained(
                    self._source.name, dtype=dtype, **options, **self._where
                )
            del tensors, options  # or the weights that an adapter replaces would stay
            # transformers fills these with random numbers, and the states would look fine.
            if missing := sorted(key for key in report["missing_keys"] if _TOWERS.isdisjoint(key.split("."))):
                raise ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}")
            self._check_placement(set(getattr(model, "hf_device_map", {}).values()))
            for holder in (model, model.base_model):
                for name in _TOWERS.intersection(dict(holder.named_children())):
                    setattr(holder, name, None)
            model = self.adapter.merge_into(model) if self.adapter else model
        except Exception as error:
            raise self._failure(error) from error
        return model.eval().requires_grad_(False)

    def _take_adapter(self, source: ModelSource) -> ModelSource:
        """The model that was named is an adapter. Returns its base."""
        if self.adapter:
            raise ValueError("it is an adapter itself: name its base model, or leave adapter out")
        if find(source.name, "config.json", source.revision):
            raise ValueError("it holds both a model and an adapter: move the adapter out, and name it as adapter")
        self.adapter = Adapter(source.name, source.revision)
        if not (base := self.adapter.config.get("base_model_name_or_path")):
            raise ValueError("it is an adapter that names no base model: give the base as model, and this as adapter")
        return replace(source, name=base, revision=self.adapter.config.get("revision"))

    def _auto_class(self) -> Any:
        kind = type(self.config)
        causal, with_images = (
            transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
            transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        )
        if kind not in causal and kind in with_images and not self.config.is_encoder_decoder:
            return transformers.AutoModelForImageTextToText
        return transformers.AutoModelForCausalLM

    def _text_only_config(self) -> Any:
        config = deepcopy(self.config)
        if config.model_type == "gemma3n":  # its vision tower needs timm to be built, only to be dropped
            kept = ("hidden_size", "rms_norm_eps", "vocab_offset", "vocab_size")
            sizes = {name: getattr(config.vision_config, name) for name in kept}
            vars(config)["vision_config"] = transformers.SiglipVisionConfig(
                num_hidden_layers=0, num_attention_heads=1, **sizes
            )
        text_config = config.get_text_config(decoder=True)
        if getattr(text_config, "use_bidirectional_attention", None) == "vision":  # a mask that text never meets
            text_config.use_bidirectional_attention = None
        return config

    def _outline(self) -> Any:
        """The model with no weights."""
        with torch.device("meta"):
            remote = self._source.trust_remote_code
            return self._auto_class().from_config(self._text_only_config(), trust_remote_code=remote)

    def _weight_bytes(self, dtype: Any, quantized: bool) -> int:
        if quantized and (stored := sum(tensor.nbytes for tensor in self.tensors().values())):
            return stored
        stated = self.config.dtype or self.config.get_text_config(decoder=True).dtype or torch.float32
        return self._outline().num_parameters() * (stated if dtype == "auto" else dtype).itemsize

    def _check_placement(self, places: set[int | str]) -> None:
        if "disk" in places:
            raise MemoryError("it does not fit in the memory of the GPUs and the CPU together")
        if (
            "cpu" in places
            and self._source.device == "auto"
            and torch.cuda.is_available()
            and not self._source.cpu_offload
        ):
            raise MemoryError("it does not fit on the GPUs; cpu_offload keeps the rest on the CPU, many times slower")

    def _failure(self, error: Exception) -> LoadFailed:
        return LoadFailed(f"Cannot load the model {self._source.name}: {one_line(error)}")
