"""What the plugin says of the model that its vLLM has loaded."""

import base64
from dataclasses import dataclass, field, fields
from typing import Any, Self

from ...core.errors import LoadFailed
from ..protocol import EngineFacts

PROTOCOL = 1


@dataclass(frozen=True)
class Description:
    instance: str  # new at each start
    plugin_version: str
    vllm_version: str
    model: str
    revision: str | None
    config: dict[str, Any] | None  # its config.json
    overrides: dict[str, Any]  # of that config
    vocabulary: str  # a digest
    weight_samples: list[bytes] = field(repr=False)
    layers: list[int]  # on offer, the last first
    width: int
    device: str
    ranks: int
    dtype: str
    quantization: str | None
    context: int
    block_tokens: int
    kv_capacity_tokens: int
    max_batch_tokens: int
    options: list[str]  # of its sampler

    @classmethod
    def read(cls, reply: dict[str, Any]) -> Self:
        if reply.get("protocol") != PROTOCOL:
            raise LoadFailed(
                f"lasttoken-vllm {reply.get('plugin_version')} speaks protocol {reply.get('protocol')}, and this "
                f"lasttoken speaks {PROTOCOL}; install both from the same release"
            )
        if "fault" in reply:
            raise LoadFailed(f"Cannot use this vLLM: {reply['fault']}")
        reply = reply | {"weight_samples": list(map(base64.b64decode, reply["weight_samples"]))}
        return cls(**{each.name: reply[each.name] for each in fields(cls)})

    def facts(self) -> EngineFacts:
        weights = f", with {self.quantization} weights" if self.quantization else ""
        return EngineFacts(
            device=self.device if self.ranks == 1 else f"{self.device} x{self.ranks}",
            dtype=self.dtype,
            runner="vllm",
            runner_reason=f"vLLM {self.vllm_version} and lasttoken-vllm {self.plugin_version}{weights}",
            kernels="vllm",
            depth=self.layers[0],
            width=self.width,
            has_final_norm=True,
            context=self.context,
            max_batch_tokens=self.max_batch_tokens,
            layers=frozenset(self.layers),
            layers_reason="start `lasttoken-vllm serve` with that layer in --layers",
        )

    def lost_since(self, first: "Description") -> str | None:
        """What a restarted vLLM no longer has of all that callers were promised."""
        changes = {
            "its weights": self.weight_samples != first.weight_samples,
            "its config": (self.config, self.overrides) != (first.config, first.overrides),
            "its tokenizer": self.vocabulary != first.vocabulary,
            "its precision": (self.dtype, self.quantization) != (first.dtype, first.quantization),
            "the layers on offer": not set(self.layers) >= set(first.layers),
            "its context length": self.context < first.context,
        }
        return ", ".join(name for name, changed in changes.items() if changed) or None
