"""Faults that show only on GPUs, met here through stand-ins."""

import logging
import os
import random
import weakref
from dataclasses import replace

import pytest
import torch
from accelerate import dispatch_model
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM

from lasttoken.core.errors import LoadFailed
from lasttoken.engine.local.kernels.torch import attention
from lasttoken.engine.local.loop import Loop
from lasttoken.engine.local.runners import graphed
from lasttoken.engine.local.runners.choice import RunnerOptions, choose_runner
from lasttoken.engine.local.runners.forward import Forward
from lasttoken.engine.local.scheduling.memory import Memory
from lasttoken.engine.local.scheduling.scheduler import Scheduler
from lasttoken.engine.protocol import NewToken, Prompt, Request, Wanted
from lasttoken.engine.sampling import Sampling
from lasttoken.model import hardware
from lasttoken.model.loading import Checkpoint, ModelSource
from tests.gpu import cases
from tests.support.cards import FIRST, SECOND, Cards
from tests.support.models import save_tiny
from tests.support.stock import TOLERANCE, Stock, difference

PROMPT = list(range(100, 120))


def on_two_cards(path):
    model = AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32).requires_grad_(False)
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.layers.1"]
    second = ["model.layers.2", "model.layers.3", "model.norm", "lm_head"]
    places = dict.fromkeys(first, FIRST) | dict.fromkeys(second, SECOND)
    return dispatch_model(model, places, main_device=FIRST, skip_keys=model._skip_keys_device_placement)


def test_the_stand_ins_refuse_logit_rows_that_pass_through_accelerates_hook(tmp_path):
    with Cards():
        model, ids = on_two_cards(save_tiny(tmp_path, "qwen3")), torch.tensor([PROMPT], device=FIRST)
        assert model(ids).logits.device == torch.device(FIRST)
        with pytest.raises(RuntimeError, match="same device"):
            model(ids, logits_to_keep=torch.tensor([3]))


@pytest.mark.parametrize("runner", ["packed", "stock"])
@pytest.mark.parametrize("name", ["gpt_oss", "hybrid"])
def test_a_model_on_two_cards_is_exact(name, runner, tmp_path):
    path, events = save_tiny(tmp_path, name), []
    sampling = Sampling(3, temperature=1, top_p=0.9, repetition_penalty=1.1)
    prompts = (Prompt(tuple(PROMPT), sampling, Wanted((1, 4), final=True, logprobs_from=20), seed=0),)
    with Cards(), torch.inference_mode():
        choice = choose_runner(lambda: on_two_cards(path), RunnerOptions(runner, graph_rows=4))
        assert (choice.facts.device, choice.facts.kernels) == (f"{FIRST},{SECOND}", "torch")
        assert set(choice.token_bytes) == {FIRST, SECOND}
        assert "from its start" not in choice.facts.runner_reason
        slots = 4 if choice.state_bytes else 0
        choice.runner.allocate(choice.spec, 12, slots)
        loop = Loop(Scheduler(16, 4, Memory(12, slots, runner == "packed")), choice.runner)
        loop.add(request := Request(prompts, n=2))
        while loop.groups:
            events += loop.step()[request]
    stock = Stock.of(path)
    for row in range(2):
        *answer, end = (event for event in events if event.row == row)
        text = PROMPT + [token.id for token in answer if isinstance(token, NewToken)]
        assert difference([token.logprob.logprob for token in answer], stock.logprobs(text)[19:]) <= TOLERANCE
        for layer in (1, 4):
            assert difference(end.states[22][layer], stock.states(text)[layer][-1]) <= TOLERANCE


def test_graphs_are_for_a_model_that_is_whole_on_one_card(tmp_path):
    forward = Forward(Checkpoint(ModelSource(save_tiny(tmp_path, "llama"), device="cpu")).load())
    forward.device = torch.device("cuda:0")
    assert graphed.capture_on(forward)
    dispatch_model(forward.model, {"": "cpu"}, force_hooks=True)
    assert not graphed.capture_on(forward)


def test_torchs_attention_never_takes_cudnn(monkeypatch):
    allowed, attend = set(), attention.scaled_dot_product_attention

    def noting(*arguments, **options):
        allowed.add(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(attention, "scaled_dot_product_attention", noting)
    spec, batch, blocks = cases.attention_case(0)
    spec = replace(spec, value_width=spec.key_width)
    cases.attended(attention.TorchStore, spec, batch, blocks)
    assert allowed == {False}


def test_torchs_attention_builds_scores_a_tile_at_a_time(monkeypatch):
    class Scores(TorchFunctionMode):
        largest = 0

        def __torch_function__(self, function, _, arguments=(), options=None):
            if function.__name__ == "softmax":
                self.largest = max(self.largest, arguments[0].numel())
            return function(*arguments, **options or {})

    spec = replace(cases.attention_case(3)[0], shares=None)  # with sinks and a softcap
    step = cases.batch_of([(100, 200)], random.Random(0))
    whole = cases.attended(attention.TorchStore, spec, *step)
    monkeypatch.setattr(attention, "_SCORES", 10_000)
    with Scores() as scores:
        torch.testing.assert_close(cases.attended(attention.TorchStore, spec, *step), whole)
    assert 0 < scores.largest <= 10_100


def test_a_fallback_frees_the_model_before_it_loads_another(tmp_path, monkeypatch):
    checkpoint, weights = Checkpoint(ModelSource(save_tiny(tmp_path, "gemma2"), dtype="float32")), []

    def load():
        assert not any(weight() is not None for weight in weights)
        model = checkpoint.load()
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(attention.TorchStore, "attend", lambda *_: 1 / 0)
    choice = choose_runner(load, RunnerOptions(kernels="torch"))
    assert choice.facts.runner == "stock" and len(weights) == 2 * sum(weight() is not None for weight in weights)


def test_layers_spill_to_the_cpu_only_when_that_is_asked_for(tmp_path, monkeypatch):
    path, load = save_tiny(tmp_path, "llama"), AutoModelForCausalLM.from_pretrained

    def spilling(*arguments, **options):
        model, report = load(*arguments, **options | {"device_map": "cpu"})
        model.hf_device_map = {"model": 0, "lm_head": "cpu"}
        return model, report

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", spilling)
    with pytest.raises(LoadFailed, match="cpu_offload"):
        Checkpoint(ModelSource(path)).load()
    assert Checkpoint(ModelSource(path, cpu_offload=True)).load().hf_device_map["lm_head"] == "cpu"


@pytest.mark.parametrize(("shares", "place"), [((2, 2), "cuda:0"), ((1, 2, 2), "cuda:1"), ((1, 1), "auto")])
def test_auto_takes_one_card_if_the_model_fits_there(shares, place, tmp_path, monkeypatch):
    """Each card has so many times the weights' size free."""
    path, load, places = save_tiny(tmp_path, "llama"), AutoModelForCausalLM.from_pretrained, []
    size = (tmp_path / "model.safetensors").stat().st_size

    def noting(*arguments, **options):
        places.append(options["device_map"])
        return load(*arguments, **options | {"device_map": "cpu"})

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(shares))
    monkeypatch.setattr(hardware, "free_bytes", lambda card: size * shares[torch.device(card).index])
    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", noting)
    Checkpoint(ModelSource(path)).load()
    assert places == [place]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine with no card")
def test_a_cuda_build_with_no_card_says_why_and_refuses_where_one_is_expected(tmp_path, monkeypatch, caplog):
    def too_old():
        raise RuntimeError("The NVIDIA driver on your system is too old")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "init", too_old)
    monkeypatch.setattr(hardware, "_DEVICE_FILES", tmp_path)
    monkeypatch.setattr(hardware, "_say_once", logging.getLogger().warning)
    monkeypatch.setattr(os, "environ", {})
    assert hardware.usable_device("auto") == "cpu" and "too old" in caplog.text

    def refusal(asked):
        with pytest.raises(LoadFailed, match=r"CUDA 13\.0.*too old.*set device to cpu") as failure:
            Checkpoint(ModelSource(save_tiny(tmp_path / "model", "llama"), device=asked)).load()
        return str(failure.value)

    assert "device is cuda:1" in refusal("cuda:1")
    os.environ["NVIDIA_DRIVER_CAPABILITIES"] = "compute"  # as in the image
    assert "NVIDIA_DRIVER_CAPABILITIES is set" in refusal("auto")
    os.environ.clear()
    (tmp_path / "nvidia0").touch()
    assert "nvidia0" in refusal("auto")
    assert hardware.usable_device("cpu") == "cpu"
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    assert hardware.usable_device("auto") == "cpu"
