"""Loading a checkpoint as it is."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.utils import cached_file

from ..errors import LoadFailed, one_line
from .hardware import fastest_cpu_dtype, free_bytes


@dataclass(frozen=True)
class ModelSource:
    name: str
    revision: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    trust_remote_code: bool = False


class Checkpoint:
    """A model's files, found but not yet read into memory."""

    def __init__(self, source: ModelSource) -> None:
        self._source = source
        self._where = {"revision": source.revision, "trust_remote_code": source.trust_remote_code}
        try:
            self.config = AutoConfig.from_pretrained(source.name, **self._where)
            self.folder = Path(cached_file(source.name, "config.json", revision=source.revision)).parent
        except Exception as error:
            raise self._failure(error) from error

    @property
    def revision(self) -> str | None:
        """The Hub commit; a folder has none."""
        return None if Path(self._source.name).is_dir() else self.folder.name

    def end_tokens(self) -> list[int]:
        """Those of the generation config, where there is one, and else those of the config."""
        has_own = (self.folder / "generation_config.json").exists()
        config = GenerationConfig.from_pretrained(self.folder) if has_own else None
        for holder in (config, self.config, self.config.get_text_config(decoder=True)):
            if (ids := getattr(holder, "eos_token_id", None)) is not None:
                return [ids] if isinstance(ids, int) else list(ids)
        return []

    def load(self) -> Any:
        device = "cpu" if self._source.device == "auto" and not torch.cuda.is_available() else self._source.device
        quantized = getattr(self.config, "quantization_config", None) is not None
        dtype: Any = "auto" if self._source.dtype == "auto" else getattr(torch, self._source.dtype)
        try:
            if device == "cpu" and not quantized:
                dtype = fastest_cpu_dtype() if dtype == "auto" else dtype
                self._check_fit(dtype)
            model, report = AutoModelForCausalLM.from_pretrained(
                self._source.name, dtype=dtype, device_map=device, output_loading_info=True, **self._where
            )
        except Exception as error:
            raise self._failure(error) from error
        if "disk" in getattr(model, "hf_device_map", {}).values():
            raise self._failure(MemoryError("it does not fit in the memory of the GPUs and the CPU together"))
        # transformers fills these with random numbers, and the states would look fine.
        if missing := sorted(report["missing_keys"]):
            raise self._failure(ValueError(f"its checkpoint lacks {len(missing)} weights, such as {missing[0]}"))
        return model.eval().requires_grad_(False)

    def _check_fit(self, dtype: torch.dtype) -> None:
        with torch.device("meta"):
            outline = AutoModelForCausalLM.from_config(self.config, trust_remote_code=self._source.trust_remote_code)
        needed, free = outline.num_parameters() * dtype.itemsize, free_bytes("cpu")
        if needed > free:
            raise MemoryError(f"it does not fit: its weights take {needed / 1e9:.1f} GB, and {free / 1e9:.1f} are free")

    def _failure(self, error: Exception) -> LoadFailed:
        return LoadFailed(f"Cannot load the model {self._source.name}: {one_line(error)}")
