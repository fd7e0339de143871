"""A tiny scripted Qwen3, whose tokenizer, like the real one's, declares no `response_template`."""

from itertools import pairwise

import torch

from tests.support.models import END, byte_tokenizer, save_tiny

TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.reasoning_content }}{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if not tools or messages[-1].role == 'tool' %} {% endif %}{% endif %}"
)
ARGUMENTS = '{"a": 2, "b": 3}'
CALLING = ["<think>", "Sum it.", "</think>", "Wait.", "<tool_call>", f'{{"name": "add", "arguments": {ARGUMENTS}}}']
ANSWERING = ["It is", " five."]


def save_tool_model(folder):
    """Offered tools, it reasons, says "Wait." and calls `add`. Otherwise, or given a result, it says "It is five."."""
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = TEMPLATE
    tokenizer.add_tokens(["<|im_start|>", *CALLING[1::2], "<tool_call>", "</tool_call>", *ANSWERING])
    scripts = [
        [*tokenizer.encode("".join(words), add_special_tokens=False), END]
        for words in (["\n", *CALLING, "</tool_call>"], [" ", *ANSWERING])
    ]

    def edit(model):
        (layer,), embeddings = model.model.layers, model.model.embed_tokens.weight
        for weight in (layer.self_attn.o_proj.weight, layer.mlp.down_proj.weight, model.lm_head.weight):
            weight.zero_()
        embeddings[END] = 1  # as the padding token it starts at zero
        embeddings[:, :16] = 0
        for axis, (token, following) in enumerate(pair for script in scripts for pair in pairwise(script)):
            embeddings[token] = torch.eye(embeddings.shape[1])[axis]
            model.lm_head.weight[following, axis] = 5

    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 4096}
    return save_tiny(folder, "qwen3", tokenizer, edit, **shape)
