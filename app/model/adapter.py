"""A PEFT LoRA folder, merged into its base model at load."""

import json
from hashlib import sha256
from pathlib import Path
from typing import Any

import torch
from transformers.utils import cached_file

CONFIG = "adapter_config.json"
_NAME = "served"
# Beside the weights, what decides the merged ones.
_SCALING = ("r", "lora_alpha", "use_rslora", "use_dora", "rank_pattern", "alpha_pattern")


def find(name: str, file: str, revision: str | None) -> Path | None:
    path = cached_file(name, file, revision=revision, _raise_exceptions_for_missing_entries=False)
    return Path(path) if path else None


class Adapter:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        if not (path := find(name, CONFIG, revision)):
            raise ValueError(f"the adapter {name} has no {CONFIG}")
        self._folder = path.parent
        self.revision = revision = None if Path(name).is_dir() else self._folder.name  # the commit
        self.config = json.loads(path.read_bytes())
        if (kind := self.config.get("peft_type")) != "LORA":
            raise ValueError(f"the adapter {name} is of the type {kind}, and only LORA is merged")
        if (self.config.get("init_lora_weights") or "") not in ("", True, "gaussian", "eva", "orthogonal"):
            raise ValueError(f"the adapter {name} changed its base model as it began: convert it to a plain LoRA")
        if not any(find(name, f"adapter_model.{suffix}", revision) for suffix in ("safetensors", "bin")):
            raise ValueError(f"the adapter {name} has no adapter_model.safetensors")

    def has_tokenizer(self) -> bool:
        return find(self.name, "tokenizer_config.json", self.revision) is not None

    def digest(self) -> bytes:
        from peft import load_peft_weights

        digest = sha256(json.dumps([self.config.get(name) or None for name in _SCALING], sort_keys=True).encode())
        for name, tensor in sorted(load_peft_weights(str(self._folder), "cpu").items()):
            digest.update(name.encode() + tensor.float().numpy().tobytes())
        return digest.digest()

    def merge_into(self, model: Any) -> Any:
        from peft import LoraConfig, PeftModel

        if getattr(model, "is_quantized", False):
            raise ValueError("an adapter cannot be merged exactly into quantized weights")
        head, embeddings = model.get_output_embeddings(), model.get_input_embeddings()
        adapted = PeftModel(model, LoraConfig.from_pretrained(str(self._folder)), _NAME)
        report = adapted.load_adapter(str(self._folder), _NAME)
        if odd := [*report.missing_keys, *report.unexpected_keys]:
            raise ValueError(f"the adapter {self.name} does not fit it: {len(odd)} weights differ, such as {odd[0]}")
        wrapped = (model.get_output_embeddings(), model.get_input_embeddings()) != (head, embeddings)
        if wrapped and head.weight is embeddings.weight:  # or what is merged into one would change both
            head.weight = torch.nn.Parameter(head.weight.clone())
        return adapted.merge_and_unload(safe_merge=True)
