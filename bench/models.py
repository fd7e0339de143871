"""The model under test as transformers loads it, from a checkpoint or with seeded random weights."""

import re
import zlib
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig
from transformers.utils import logging

from .plan import Plan
from .workloads import Encoder

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
logging.disable_progress_bar()


def load_config(plan: Plan) -> Any:
    if plan.random_weights and not Path(plan.model).is_dir():  # 1.2 billion parameters, shaped like Llama 3.2 1B
        return LlamaConfig(
            vocab_size=128256,
            hidden_size=2048,
            intermediate_size=8192,
            num_hidden_layers=16,
            num_attention_heads=32,
            num_key_value_heads=8,
            max_position_embeddings=8192,
            tie_word_embeddings=True,
        )
    return AutoConfig.from_pretrained(plan.model)


def load_model(plan: Plan, dtype: str) -> Any:
    if not plan.random_weights:
        return AutoModelForCausalLM.from_pretrained(plan.model, dtype=dtype, device_map=DEVICE).eval()
    torch.manual_seed(0)
    with torch.device(DEVICE):
        model = AutoModelForCausalLM.from_config(load_config(plan), dtype=torch.bfloat16)
    for parameter in model.parameters():  # like a bfloat16 checkpoint; `to` would round the rotary tables too
        parameter.data = parameter.data.to(getattr(torch, dtype))
    return model.eval()


def end_token_ids(model: Any) -> list[int]:
    ids = model.generation_config.eos_token_id
    return [ids] if isinstance(ids, int) else list(ids or [])


def load_encoder(plan: Plan) -> Encoder:
    if plan.random_weights:
        vocabulary = load_config(plan).get_text_config().vocab_size
        return lambda text, chat: _stand_in_ids(text, chat, vocabulary)
    tokenizer = AutoTokenizer.from_pretrained(plan.model)

    def encode(text: str, chat: bool) -> list[int]:
        if chat and tokenizer.chat_template:
            turn = [{"role": "user", "content": text}]
            return tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=False)
        return tokenizer(text)["input_ids"]

    return encode


def _stand_in_ids(text: str, chat: bool, vocabulary: int) -> list[int]:
    """One id per word, digit or sign, so that lengths and shared prefixes stay as with a tokenizer."""
    pieces = re.findall(r"[^\W\d]+|\S|\n", text)
    if chat:
        pieces = ["<template>"] * 24 + pieces + ["<template>"] * 6
    return [zlib.crc32(piece.encode()) % vocabulary for piece in pieces]


def describe_gpu() -> str:
    return f"{torch.cuda.get_device_name()} and " if DEVICE == "cuda" else ""
