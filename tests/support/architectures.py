"""A tiny random model of any architecture that transformers maps, made by shrinking its default config."""

import random
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from itertools import cycle, islice

import torch
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)

from tests.support.models import BEGIN, END, VOCABULARY, byte_tokenizer
from tests.support.services import ask
from tests.support.stock import TOLERANCE, difference

# Longer than the parity check's texts and shorter than the prompts here, so that only its reduced model can cross them.
BOUNDARY = 40
DEPTH, WIDTH, HEADS, HEAD_WIDTH = 4, 128, 4, 32
_MOST_PARAMETERS = 100e6
_SAVED_WHOLE = ("emu3", "mllama", "qwen3_5", "qwen3_5_moe")  # as published, with their towers
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (DEPTH, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks"),
    (
        WIDTH,
        "hidden_size n_embd d_model dim emb_dim embedding_dim embedding_size word_embed_proj_dim lru_width "
        "attention_hidden_size input_embedding_size output_embedding_size mamba_d_ssm",
    ),
    (
        96,
        "intermediate_size ffn_dim n_inner decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff dim_ff "
        "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size",
    ),
    (
        HEADS,
        "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads "
        "linear_num_value_heads num_experts n_routed_experts num_local_experts moe_num_experts "
        "swa_num_attention_heads linear_num_heads",
    ),
    (
        2,
        "num_key_value_heads linear_num_key_heads num_experts_per_tok moe_k moe_topk top_k_experts "
        "num_global_key_value_heads zero_expert_num swa_num_key_value_heads index_num_heads",
    ),
    (
        HEAD_WIDTH,
        "head_dim global_head_dim v_head_dim kv_lora_rank q_lora_rank moe_intermediate_size d_head dim_head "
        "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size index_head_dim "
        "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim expert_ffn_hidden_size "
        "o_lora_rank kv_channels swa_head_dim shared_experts_intermediate_size",
    ),
    (
        16,
        "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state ssm_state_size state_size mamba_chunk_size "
        "chunk_size hidden_size_per_layer_input laurel_rank index_n_heads indexer_n_heads",
    ),
    (8, "mamba_n_heads mamba_num_heads"),
    (1, "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers"),
    (
        BOUNDARY,
        "sliding_window attention_chunk_size attention_window_size window_size local_attention floor_scale "
        "index_topk keep_window_size sliding_window_size log_scaling_n_floor rel_extent indexer_budget "
        "local_attn_chunk_length",
    ),
    (256, "max_position_embeddings n_positions max_seq_len max_target_positions context_length"),
    (BEGIN, "bos_token_id"),
    (END, "eos_token_id pad_token_id"),
]
_SMALL = {name: size for size, names in _SIZES for name in names.split()}
_SMALL |= {"is_decoder": True, "initializer_range": 0.1}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [6, 5, 5]}}
# Where the rule above gives no valid model, or none with all of the architecture's kinds of layer.
_OWN = {
    "bailing_hybrid": {"n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "num_local_experts": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE["rope_parameters"]}},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "clip_qkv": 8.0, "rope_theta": 1e4}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "kimi_linear": {"num_experts_per_tok": 2, "num_local_experts": 4},
    "qwen4_exp_text": {
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": HEAD_WIDTH,
        "indexer_budget": BOUNDARY,
        "indexer_compress_ratio": 4,
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * DEPTH},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 2 * WIDTH},
    "zamba2": {"attention_hidden_size": 2 * WIDTH, "num_key_value_heads": HEADS},
    "zaya": {"num_experts_per_tok": 1},
    "bamba": {"attn_layer_indices": [1, 3], "mamba_expand": 2},
    "falcon_h1": {"mamba_n_heads": 4},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2},
    "gemma4_unified_text": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": {"full_attn_idxs": [1, 3], "layer_types": None},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba": {"intermediate_size": 2 * WIDTH},
    "mamba2": {"num_heads": 8},
    "qwen3_vl_text": _MROPE,
    "qwen3_vl_moe_text": _MROPE,
    "qwen3_vl_vision": {"depth": 1, "deepstack_visual_indexes": [], "out_hidden_size": WIDTH},
    "qwen3_vl_moe_vision": {"depth": 1, "deepstack_visual_indexes": [], "out_hidden_size": WIDTH},
    "qwen3_5_vision": {"depth": 1, "out_hidden_size": WIDTH},
    "qwen3_5_moe_vision": {"depth": 1, "out_hidden_size": WIDTH},
    "emu3": {"vocabulary_map": {"<image>": 7, "<|extra_200|>": 8}},
    "emu3_vqgan": {"base_channels": 32, "hidden_size": 128, "codebook_size": 16},
    "mllama_text_model": {"cross_attention_layers": [1]},
    "mllama_vision_model": {"image_size": 28, "num_global_layers": 1, "vision_output_dim": WIDTH},
    "xlm": {"causal": True},
}


def _shrunk(default):
    values = {name: value for name, value in vars(default).items() if not name.startswith("_")}
    depth, changes = values.get("num_hidden_layers"), {}
    for name, value in values.items():
        if isinstance(value, PreTrainedConfig):
            changes[name] = _shrunk(value)
        elif name in _SMALL and (value is not None or name in ("head_dim", "num_key_value_heads", "pad_token_id")):
            changes[name] = [_SMALL[name]] * DEPTH if isinstance(value, list) and len(value) == depth else _SMALL[name]
        elif isinstance(value, list) and len(value) == depth:  # one entry for each layer: keep every kind
            kinds = [kind for place, kind in enumerate(value) if kind not in value[:place]]
            changes[name] = list(islice(cycle(kinds), DEPTH))
    if "kv_lora_rank" in changes:
        changes |= {"num_key_value_heads": HEADS} | ({"head_dim": 16} if "head_dim" in changes else {})
    return type(default)(**changes | _OWN.get(default.model_type, {}))


def auto_class(config):
    return AutoModelForCausalLM if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING else AutoModelForImageTextToText


@torch.no_grad()
def save_architecture(folder, model_type):
    """Returns the model as stock transformers loads it back."""
    config = _shrunk(CONFIG_MAPPING[model_type]())
    if model_type == "gemma3n":
        return _save_gemma3n(folder, config)
    auto = auto_class(config)
    saved_by = AutoModelForImageTextToText if model_type in _SAVED_WHOLE else auto
    with torch.device("meta"):
        if (size := saved_by.from_config(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"it still has {size / 1e6:.0f}M parameters")
    _save(folder, saved_by, config)
    return auto.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def _save(folder, auto, config):
    torch.manual_seed(0)
    model = auto.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        if parameter.ndim == 1 or not parameter.any():  # constants would hide a mix-up
            parameter.add_(torch.randn_like(parameter) * 0.1)
        parameter.copy_(parameter.bfloat16())  # as in most checkpoints
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return model.eval()


def _save_gemma3n(folder, config):
    """The real vision tower needs timm, so the weights are saved beside another, under the real config."""
    real = config.vision_config
    real.vocab_offset, config.audio_config.vocab_offset = VOCABULARY, 2 * VOCABULARY
    kept = {name: getattr(real, name) for name in ("hidden_size", "rms_norm_eps", "vocab_offset", "vocab_size")}
    vars(config)["vision_config"] = CONFIG_MAPPING["siglip_vision_model"](
        num_hidden_layers=0, num_attention_heads=1, **kept
    )
    model = _save(folder, AutoModelForCausalLM, config)
    written = deepcopy(config)
    written.vision_config = real
    written.save_pretrained(folder)
    return model


@torch.no_grad()
def stock_state(model, tokens):
    """The last layer's, after its norm, and the logits of the token before."""
    ids = torch.tensor([tokens])
    output = model(input_ids=ids, output_hidden_states=True, use_cache=False)
    state = output.hidden_states[-1]
    if state.ndim == 4:
        state = model.base_model(input_ids=ids, use_cache=False).last_hidden_state
    return state[0, len(tokens) - 1], output.logits[0, max(0, len(tokens) - 2)]


def largest_error(service, model):
    """Over callers who share steps and a prefix, on either side of each boundary, as a share of the tolerance."""
    draw = random.Random(0)
    stem = draw.choices(range(10, 250), k=90)
    calls = [
        ([stem[:70], [*stem[:52], 9], stem[-7:]], {"max_new_tokens": 3}),
        ([stem[-BOUNDARY + 2 :]], {"max_new_tokens": 5, "n": 2, "temperature": 1, "seed": 0}),
        ([stem, stem[:1], stem[5:50]], {"mode": "embed"}),
    ]
    with ThreadPoolExecutor(len(calls)) as pool:
        replies = list(pool.map(lambda call: ask(service, call[0], logprobs=True, **call[1]), calls))
    errors = []
    for reply in replies:
        rows = (reply[key] for key in ("hidden", "logprobs", "prompt_token_ids", "token_ids"))
        for found, logprobs, prompt, answer in zip(*rows, strict=True):
            state, logits = stock_state(model, prompt + answer)
            errors.append(difference(found, state) / max(1, 1e-5 * state.abs().max().item() / TOLERANCE))
            if answer:
                scale = max(1, 1e-5 * logits.abs().max().item() / TOLERANCE)
                errors.append(difference(logprobs[-1], logits.log_softmax(-1)[answer[-1]]) / scale)
    return float(torch.tensor(errors).max())
