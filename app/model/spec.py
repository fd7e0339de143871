"""What a model computes, apart from its weights."""

import math
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

REDUCED_TOKENS = 12
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length", "max_target_positions")
_UNSTATED_CONTEXT = 2**16  # for models with no positions of their own

# Lengths past which a forward behaves differently, by the names that configs and modules keep them under.
_BOUNDARIES = (
    *("sliding_window", "attention_chunk_size", "attention_window_size", "window_size", "local_attention"),
    *("original_max_position_embeddings", "floor_scale", "index_topk", "keep_window_size"),
    *("indexer_budget", "token_budget", "sliding_window_size", "log_scaling_n_floor"),
)
# Other settings that change the states and leave the weights' shapes alone. Stored fingerprints depend on this list.
_CONSTANTS = (
    *("layer_types", "no_rope_layers", "rope_parameters", "rope_interleave", "rotary_dim", "alibi", "is_causal"),
    *("num_attention_heads", "num_key_value_heads", "num_kv_shared_layers", "query_pre_attn_scalar", "clip_qkv"),
    *("attn_logit_softcapping", "final_logit_softcapping", "attn_temperature_tuning", "attn_scale", "use_qk_norm"),
    *("hidden_act", "hidden_activation", "activation_function", "swiglu_limit", "time_step_limit"),
    *("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_eps", "norm_epsilon"),
    *("parallel_attn", "use_parallel_residual", "do_layer_norm_before", "scale_embedding", "scale_attn_weights"),
    *("scale_attn_by_inverse_layer_idx", "scale_emb", "scale_depth", "logit_scale", "logits_scaling"),
    *("attention_multiplier", "embedding_multiplier", "residual_multiplier", "key_multiplier", "lm_head_multiplier"),
    *("attention_in_multiplier", "attention_out_multiplier", "mlp_multipliers", "ssm_multipliers"),
    *("ssm_in_multiplier", "ssm_out_multiplier"),
    *("num_experts_per_tok", "top_k_experts", "norm_topk_prob", "routed_scaling_factor", "n_group", "topk_group"),
)
# When fingerprints were first stored, these kept some of the settings above under other names, which they leave out.
_WITH_OTHER_NAMES = """
    bailing_hybrid bamba bart bigbird_pegasus blenderbot blenderbot-small bloom codegen ctrl dbrx diffusion_gemma_text
    ernie4_5_moe ernie4_5_vl_moe_text exaone falcon_h1 gpt-sw3 gpt2 gpt_bigcode gpt_neo gptj hunyuan_v1_moe
    inkling2_loop_text inkling2_text inkling_text kimi_linear kosmos_2_5_text_model kosmos_2_text_model lfm3
    longcat_flash marian mbart minicpm3 molmo2_text mpt mvp nemotron_h openai-gpt pegasus pix2struct_text_model plbart
    pp_formulanet_text prophetnet recurrent_gemma trocr udop whisper xglm xlm xlnet zamba zamba2 dots3_note_text
"""


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    device: torch.device
    dtype: torch.dtype
    query_heads: int
    heads: int  # of keys and values
    key_width: int
    value_width: int
    scale: float
    window: int | None = None  # a token sees so many, itself included
    chunk: int | None = None  # a token sees its own run of so many
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # one logit per query head, with no value behind it
    latent: bool = False  # a value is the start of its key, and is not stored apart
    shares: int | None = None  # the earlier layer whose keys and values it reads

    @property
    def kind(self) -> str:
        reach = "sliding" if self.window else "chunked" if self.chunk else "full"
        return "shared" if self.shares is not None else "latent" if self.latent else reach

    @property
    def token_bytes(self) -> int:
        width = self.key_width + (0 if self.latent else self.value_width)
        return self.heads * width * self.dtype.itemsize if self.shares is None else 0


@dataclass(frozen=True)
class RecurrentSpec:
    """A float32 state of one size for each sequence: a convolution's window, or a recurrence's memory."""

    device: torch.device
    shape: tuple[int, ...]
    kind = "recurrent"


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[AttentionSpec | RecurrentSpec, ...] = ()  # each operation that mixes tokens, in a forward's order
    rope_switch: int | None = None  # past so many tokens, every position is rotated differently
    obstacle: str | None = None  # why the forward cannot be taken apart into such layers

    @property
    def token_bytes(self) -> Counter[str]:
        """By device."""
        sizes: Counter[str] = Counter()
        for layer in self.layers:
            sizes[str(layer.device)] += layer.token_bytes if isinstance(layer, AttentionSpec) else 0
        return +sizes

    @property
    def state_bytes(self) -> Counter[str]:
        """By device, for one sequence."""
        sizes: Counter[str] = Counter()
        for layer in self.layers:
            sizes[str(layer.device)] += 4 * math.prod(layer.shape) if isinstance(layer, RecurrentSpec) else 0
        return +sizes


def describe_config(config: Any, written: dict[str, Any]) -> dict[str, Any]:
    """What a `ModelSpec` follows from, and the constants around it. Needs no weights, so every engine has the same.

    A setting that transformers has renamed keeps its name here: through its alias, or as config.json has it `written`.
    """
    names, values = (*_BOUNDARIES, *_CONSTANTS), config.to_dict()
    if type(config).__module__.startswith("transformers.") and config.model_type not in _WITH_OTHER_NAMES.split():
        for name in names:
            if name not in values:
                values[name] = values.pop(config.attribute_map.get(name), written.get(name))
    values = {name: value for name, value in values.items() if name in names}
    if set(values.get("layer_types") or ()) == {"full_attention"}:
        del values["layer_types"]
    return {name: _plain(value) for name, value in values.items() if value is not None}


def _plain(value: Any) -> Any:
    """10000 and 10000.0 are one setting."""
    if isinstance(value, dict):
        return {str(name): _plain(each) for name, each in value.items() if each is not None and name != "type"}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return float(value) if isinstance(value, int) else value


def context_length(config: Any) -> int:
    stated = (getattr(config, name, None) or 0 for name in _CONTEXT_FIELDS)
    return next((length for length in stated if length > 0), _UNSTATED_CONTEXT)


def rope_switch(config: Any) -> int | None:
    """Dynamic RoPE has none, since it switches only past the context."""
    switching = (rope for rope in _ropes(config) if rope.get("rope_type") == "longrope")
    return next((rope["original_max_position_embeddings"] for rope in switching), None)


@contextmanager
def reduced(model: Any) -> Iterator[None]:
    """Meanwhile every boundary within the context lies at `REDUCED_TOKENS`, where a short text crosses it."""
    context = context_length(model.config.get_text_config(decoder=True))
    configs = {id(config): config for module in model.modules() if (config := vars(module).get("config"))}.values()
    holders: list[Any] = [
        *map(vars, model.modules()),
        *map(vars, configs),
        *(rope for c in configs for rope in _ropes(c)),
    ]
    with ExitStack() as restore:
        for holder in holders:
            for name in _BOUNDARIES:
                if type(size := holder.get(name)) is int and REDUCED_TOKENS < size < context:
                    restore.callback(holder.__setitem__, name, size)
                    holder[name] = REDUCED_TOKENS
        yield


def _ropes(config: Any) -> list[dict[str, Any]]:
    parameters = vars(config).get("rope_parameters") or {}
    return [parameters, *(rope for rope in parameters.values() if isinstance(rope, dict))]
