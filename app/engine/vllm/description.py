"""What the plugin says of the model that its vLLM has loaded."""

from dataclasses import dataclass, fields
from typing import Any, Self

from ...core.errors import LoadFailed
from ..protocol import EngineFacts

PROTOCOL = 2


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
    weights: str | None  # a digest of their samples
    layers: list[int]  # on offer, the last first
    width: int
    device: str
    ranks: int
    dtype: str
    quantization: str | None
    kv_dtype: str | None  # if it is not `dtype`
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
        return cls(**{each.name: reply[each.name] for each in fields(cls)})

    @property
    def precision(self) -> str:
        """A quantized checkpoint shows in the fingerprint. What vLLM rounds by itself shows here."""
        config = self.config or {}
        as_stored = any("quantization_config" in each for each in (config, config.get("text_config") or {}))
        rounded = {"weights": None if as_stored else self.quantization, "kv": self.kv_dtype}
        return self.dtype + "".join(f"+{kind}-{what}" for what, kind in rounded.items() if kind)

    def facts(self) -> EngineFacts:
        weights = f", with {self.quantization} weights" if self.quantization else ""
        return EngineFacts(
            device=self.device if self.ranks == 1 else f"{self.device} x{self.ranks}",
            dtype=self.precision,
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
            "its weights": self.weights != first.weights,
            "its config": (self.config, self.overrides) != (first.config, first.overrides),
            "its tokenizer": self.vocabulary != first.vocabulary,
            "its precision": (self.precision, self.quantization) != (first.precision, first.quantization),
            "the layers on offer": not set(self.layers) >= set(first.layers),
            "its context length": self.context < first.context,
        }
        return ", ".join(name for name, changed in changes.items() if changed) or None
