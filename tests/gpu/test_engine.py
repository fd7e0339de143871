"""Whole models on the Triton kernels and in graphs. With no GPU, the interpreter and `recording` stand in."""

import logging
import os
import random
from contextlib import closing
from queue import SimpleQueue

import pytest
import torch
from transformers import AutoModelForCausalLM

pytest.importorskip("triton")

from lasttoken.core.errors import LoadFailed
from lasttoken.engine.local.build import EngineOptions, build_engine
from lasttoken.engine.local.kernels.triton import attention, store
from lasttoken.engine.local.runners import graphed
from lasttoken.engine.protocol import Failure, NewToken, Prompt, Request, RowEnd, Wanted
from lasttoken.engine.sampling import Sampling
from tests.gpu import recording
from tests.gpu.cases import DEVICE
from tests.support.models import TINY, save_tiny
from tests.support.stock import TOLERANCE, Stock, difference

# The interpreter takes milliseconds for each head of each row.
NARROW = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
LINEAR = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
QUICK = {"gemma2": NARROW, "hybrid": NARROW | LINEAR}
MORE = TINY.keys() - {"long_rope"} if DEVICE.type == "cuda" or "CASES" in os.environ else set()
EXPERTS = {"qwen3_moe", "gpt_oss", "hybrid_moe"}  # in float32, their routing waits for the device


@pytest.fixture(autouse=True)
def replays(monkeypatch):
    """The rows of each step that a graph ran."""
    if DEVICE.type == "cpu":
        monkeypatch.setattr(graphed, "capture_on", lambda _: lambda: recording.capture)
    sizes, run = [], graphed.GraphedRunner._padded
    monkeypatch.setattr(graphed.GraphedRunner, "_padded", lambda *a: sizes.append(len(a[1].tokens)) or run(*a))
    return sizes


@pytest.fixture(scope="module")
def one_layer(tmp_path_factory):
    shape = NARROW | {"num_attention_heads": 1, "num_hidden_layers": 1}
    return save_tiny(tmp_path_factory.mktemp("one_layer"), "llama", **shape)


def engine_on(path, edit=lambda model: None, **options):
    def load():
        # Eager, since in transformers 5.17 the default drops a softcap.
        model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")
        edit(model.to(DEVICE).requires_grad_(False))
        return model

    return closing(build_engine(load, EngineOptions(**{"kernels": "triton", "max_batch_rows": 4} | options)))


def assert_exact(engine, path, lengths):
    """For each prompt's length and answer's length: greedy tokens, and every layer's state at the last."""
    draw, layers, heard = random.Random(0), tuple(range(engine.facts.depth + 1)), SimpleQueue()
    texts = [draw.choices(range(10, 250), k=prompt) for prompt, _ in lengths]
    prompts = (
        Prompt(tuple(text), Sampling(max_new_tokens=answer), Wanted(layers, final=True))
        for text, (_, answer) in zip(texts, lengths, strict=True)
    )
    engine.submit(Request(tuple(prompts)), heard.put)
    stock, left = Stock.of(path), len(texts)
    while left:
        for event in heard.get():
            match event:
                case Failure():
                    raise event.error
                case NewToken():
                    assert event.id == stock.logits(texts[event.row])[-1].argmax()
                    texts[event.row].append(event.id)
                case RowEnd():
                    left, text = left - 1, texts[event.row]
                    for layer, expected in enumerate(stock.states(text)):
                        assert difference(event.states[len(text) - 1][layer], expected[-1]) <= TOLERANCE


@pytest.mark.parametrize("name", sorted(MORE | QUICK.keys()))
@pytest.mark.slow
def test_a_model_is_exact_in_graphs(name, tmp_path, replays):
    path = save_tiny(tmp_path, name, **QUICK.get(name, {}))
    with engine_on(path) as engine:
        replays.clear()
        assert_exact(engine, path, [(3, 1), (15, 3), (9, 2)])
    if name not in EXPERTS:
        assert engine.facts.kernels == "triton+graphs"
        assert {1, 2, 3} <= set(replays)  # three rows are padded to four


def test_a_model_that_waits_for_the_device_decodes_with_no_graph(one_layer, caplog):
    def wait(model):
        model.model.norm.register_forward_hook(lambda _, inputs, out: out.nan_to_num() if out.isnan().any() else out)

    with caplog.at_level(logging.WARNING), engine_on(one_layer, wait) as engine:
        assert engine.facts.kernels == "triton"
        assert "graphs were refused" in engine.facts.runner_reason
        assert "no CUDA graphs" in caplog.text
        assert_exact(engine, one_layer, [(5, 2)])


def test_a_graph_that_replays_a_stale_step_fails_the_parity_check(one_layer, monkeypatch):
    load = graphed.GraphedRunner._load

    def forget_positions(runner, batch):
        batch.positions[:] = 0
        load(runner, batch)

    monkeypatch.setattr(graphed.GraphedRunner, "_load", forget_positions)
    with engine_on(one_layer) as engine:
        assert engine.facts.kernels == "triton"
        assert "failed the parity check" in engine.facts.runner_reason


def test_a_fault_that_shows_only_in_a_long_context_is_caught(one_layer, monkeypatch):
    launch = store.launch

    def merge_two_splits(kernel, grid, *arguments, **constants):
        launch(kernel, grid, *arguments, **constants | ({"SPLITS": 2} if kernel is attention.merge else {}))

    monkeypatch.setattr(store, "launch", merge_two_splits)
    with pytest.raises(LoadFailed, match="long context"):
        engine_on(one_layer)
