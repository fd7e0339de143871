"""The real test models, and tiny random ones of other architectures."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "distilbert/distilgpt2"

BEGIN, END, TURN, TURN_END, THINK, THINK_END = range(6)
VOCABULARY = 262
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</turn>\n{% endfor %}"
    "{% if add_generation_prompt %}<turn>assistant\n{% if enable_thinking %}<think>{% endif %}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "bos_token_id": BEGIN,
    "eos_token_id": END,
    "pad_token_id": END,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LINEAR = {
    "layer_types": ["linear_attention", "full_attention"] * 2,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_GEMMA3 = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"] * 2}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}

# name: (model type, config)
TINY = {
    "llama": ("llama", SHAPE | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", SHAPE | {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 2}),
    "qwen3": ("qwen3", SHAPE),
    "qwen3_moe": ("qwen3_moe", SHAPE | _EXPERTS | {"head_dim": 64, "num_key_value_heads": 1, "num_hidden_layers": 3}),
    "mistral": (
        "mistral",
        SHAPE
        | {"sliding_window": 11, "head_dim": 96, "num_attention_heads": 14, "num_hidden_layers": 1, "hidden_size": 224},
    ),
    "gemma2": ("gemma2", SHAPE | {"sliding_window": 7, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", SHAPE | _GEMMA3),
    "phi3": ("phi3", SHAPE | {"head_dim": 64, "partial_rotary_factor": 0.5, "num_hidden_layers": 2}),
    "smollm3": ("smollm3", SHAPE | {"no_rope_layer_interval": 2}),
    "gpt_oss": ("gpt_oss", SHAPE | {"sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "nested": (
        "gemma3",
        {"text_config": SHAPE | _GEMMA3, "vision_config": _VISION | {"image_size": 28, "patch_size": 14}},
    ),
    "hybrid": ("qwen3_5_text", SHAPE | _LINEAR),
    "lean_hybrid": (  # the lean step needs wider rotations than those of "hybrid"
        "qwen3_5_text",
        SHAPE
        | _LINEAR
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2, "num_hidden_layers": 6}
        | {"head_dim": 64, "partial_rotary_factor": 0.5, "attention_bias": True},
    ),
    "hybrid_moe": ("qwen3_next", SHAPE | _LINEAR | _EXPERTS | {"shared_expert_intermediate_size": 32}),
    "long_rope": ("llama", SHAPE | {"rope_parameters": _LONG_ROPE | {"original_max_position_embeddings": 40}}),
}


def byte_tokenizer():
    """One token per byte. It adds a begin token, and its reasoning markers are special tokens."""
    specials = ["<s>", "</s>", "<turn>", "</turn>", "<think>", "</think>"]
    vocabulary = {token: n for n, token in enumerate(specials + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    backend = Tokenizer(models.BPE(vocabulary, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BEGIN)])
    backend.add_special_tokens(specials)
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)


@torch.no_grad()
def save_tiny(folder, name, tokenizer=None, edit=None, **changes):
    """`edit(model)` may change the weights before they are saved."""
    model_type, config = TINY[name]
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config | changes))
    for parameter in model.parameters():
        if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
            parameter.add_(torch.randn_like(parameter) * 0.1)
        parameter.copy_(parameter.bfloat16())  # as in most checkpoints
    if edit:
        edit(model)
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return str(folder)
