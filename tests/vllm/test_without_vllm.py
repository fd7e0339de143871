"""Where the plugin and lasttoken must agree though they share no code, and what happens with no vLLM."""

import json
import random
import socket
from dataclasses import fields
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lasttoken_vllm import PROTOCOL, versions, weights
from lasttoken_vllm.cli import vllm_arguments
from lasttoken_vllm.last_layer import finisher
from lasttoken_vllm.layers import check_inner_states
from lasttoken_vllm.reader import StateReader
from lasttoken_vllm.rows import Row
from lasttoken_vllm.schemas import Wanted as Told
from transformers import AutoTokenizer

from lasttoken.core.errors import InvalidInput, LoadFailed
from lasttoken.core.settings import Settings
from lasttoken.core.strict import parse
from lasttoken.engine.protocol import Prompt, RowEnd, Wanted
from lasttoken.engine.sampling import Sampling
from lasttoken.engine.vllm import description
from lasttoken.engine.vllm.rows import RowReader
from lasttoken.engine.vllm.self_check import check_inner_layers
from lasttoken.model.identity import weight_samples, weights_digest
from lasttoken.model.text import TextCodec
from tests.server.serving import served
from tests.support.models import SMOL, byte_tokenizer, save_tiny
from tests.support.services import service_on

PIECES = ["a", "b", "ab", " a", "\n", "\n\n", "é", "語", "🦜", "\ufffd", " the"]


@pytest.mark.parametrize("load", [byte_tokenizer, lambda: AutoTokenizer.from_pretrained(SMOL)], ids=["bytes", "smol"])
def test_the_worker_ends_a_row_where_we_do_and_has_kept_the_states_that_we_need(load):
    codec, chance, reasons = TextCodec(load(), [], 2**16), random.Random(0), set()

    def text(most):
        return "".join(chance.choices(PIECES, k=chance.randint(1, most)))

    for _ in range(600):
        prompt, answer = codec.encode(text(3)), codec.encode(text(14), add_special_tokens=False)
        if chance.random() < 0.3:  # bytes that make no character
            chance.shuffle(answer)
        answer.insert(chance.randint(0, 2 * len(answer)), codec.text_end)
        ending = {"max_new_tokens": chance.randint(0, len(answer)), "min_tokens": chance.choice([0, 0, 3])}
        ending |= {"stop": tuple(text(3) for _ in range(chance.randint(0, 3))), "end_tokens": codec.end_tokens}
        wanted = {"positions": frozenset(chance.sample(range(len(prompt)), 1)), "final": True, "text": True}

        row, position = Row(Told(**ending, **wanted), prompt, codec.decode_known, 1), 0
        while position <= row.final:
            drawn = [*answer, 0][position + 1 - len(prompt)] if position + 1 >= len(prompt) else None
            if position in row.candidates(position, position + 1) and row.keeps(position, drawn):
                row.states[position] = ""
            position += 1

        reader = RowReader(0, Prompt(tuple(prompt), Sampling(**ending), Wanted(**wanted)), codec.decode_known, 1)
        *_, end = reader.read(
            json.loads(json.dumps({"tokens": row.answer, "end": {"states": row.states, "pruned": False}}))
        )
        assert isinstance(end, RowEnd)
        assert {end.text_position, row.final} <= end.states.keys()
        reasons.add(end.reason)
    assert reasons == {"eos_token", "stop_sequence", "length"}


def test_the_plugin_samples_a_checkpoint_as_we_do(tmp_path):
    from safetensors.torch import load_file

    folder = Path(save_tiny(tmp_path / "model", "qwen3_moe"))
    torch.save(load_file(folder / "model.safetensors"), tmp_path / "pytorch_model.bin")
    for each in (folder, tmp_path, weights.weights_folder(SMOL, None, None)):
        assert weights.weight_samples(each) == sorted(set(weight_samples(each))) != []
        shape, vocabulary = ["llama", 2, 64, None], {"b": 0, "a": 1}
        theirs = weights.weights_digest(weights.weight_samples(each), shape, vocabulary)
        assert theirs == weights_digest(weight_samples(each), shape, vocabulary)


def test_a_checkpoint_with_very_many_experts_is_sampled_at_some(tmp_path):
    from safetensors.numpy import save_file

    names = [f"layers.{n}.mlp.experts.{expert}.up_proj.weight" for n in range(82) for expert in range(512)]
    names += [f"layers.{n}.self_attn.o_proj.weight" for n in range(82)]
    save_file({name: np.full((1, 1), n, np.float32) for n, name in enumerate(names)}, tmp_path / "model.safetensors")
    samples = weights.weight_samples(tmp_path)
    assert samples == sorted(weight_samples(tmp_path)) and 3500 < len(samples) < 5000
    read = {names[int(np.frombuffer(sample, np.float32)[0])] for sample in samples}
    assert read >= set(names[-82:]) and len({name.split(".")[1] for name in read if "experts" in name}) == 82


@pytest.mark.parametrize(
    ("version", "taken"), [("0.31.9", False), ("0.32.0+cpu", True), ("0.36.1", True), ("0.37", False)]
)
def test_the_versions_of_vllm_that_are_taken(version, taken, monkeypatch):
    monkeypatch.setattr(versions, "version", lambda _: version)
    assert (versions.version_fault() is None) == taken


def test_inner_layers_are_refused_by_a_models_class():
    plain, sparse = type("Plain", (), {}), type("DeepseekV32ForCausalLM", (), {})
    check_inner_states(["LlamaForCausalLM"], plain, True)
    for refused in (
        (["JambaForCausalLM"], plain, False),
        (["GlmMoeDsaForCausalLM"], plain, True),
        ([], type("Heir", (sparse,), {}), True),
    ):
        with pytest.raises(ValueError, match="leave --layers out"):
            check_inner_states(*refused)


def test_states_that_cannot_be_read_fail_their_rows_and_not_the_worker():
    reader = StateReader([2, -1], 4, str, lambda states: states, torch.device("cpu"))

    def step(name, layers):
        asked = SimpleNamespace(extra_args={"lasttoken": {"layers": [2], "final": True, "max_new_tokens": 0}})
        new = SimpleNamespace(req_id=name, sampling_params=asked, prompt_token_ids=[5, 6], num_computed_tokens=0)
        scheduled = SimpleNamespace(
            finished_req_ids=[],
            scheduled_new_reqs=[new],
            scheduled_cached_reqs=SimpleNamespace(req_ids=[], num_computed_tokens=[]),
            num_scheduled_tokens={name: 2},
        )
        reader.admit(scheduled)
        return reader.pick(reader.gather(scheduled, [name], layers), {name: [7]})[name]

    for name, layers in {"one short": [torch.ones(2, 4)], "narrow": [torch.ones(2, 4), torch.ones(2, 2)]}.items():
        news = step(name, layers)
        assert news["length"] == 0 and "did not give each token's state" in news["fault"]
    assert list(step("whole", [torch.ones(2, 4)] * 2)["end"]["states"]) == [1]


@pytest.mark.parametrize(
    ("given", "dtype"),
    [
        ({}, "bfloat16"),
        ({"quantization": "fp8"}, "bfloat16+fp8-weights"),
        ({"kv_dtype": "fp8_e4m3"}, "bfloat16+fp8_e4m3-kv"),
        ({"quantization": "fp8", "config": {"quantization_config": {}}}, "bfloat16"),  # its fingerprint tells
    ],
)
def test_what_vllm_rounds_is_part_of_its_precision(given, dtype):
    blank = dict.fromkeys(each.name for each in fields(description.Description))
    assert description.Description(**blank | {"dtype": "bfloat16", "layers": [2]} | given).facts().dtype == dtype


def test_the_last_state_is_normed_and_unscaled_wherever_the_model_does_that():
    class Processor(torch.nn.Module):
        def forward(self, head, hidden_states):
            raise AssertionError("a product that every rank must join")

    processor, norm, states = Processor(), torch.nn.RMSNorm(8), torch.randn(3, 8)

    def finished(compute_logits, **more):
        return finisher(SimpleNamespace(compute_logits=compute_logits, **more), [processor], torch.ones(1, 8))(states)

    assert finished(lambda rows: processor(None, rows)) is states
    assert torch.equal(finished(lambda rows: processor(None, rows), scale_width=4), states * 4)
    assert torch.equal(finished(lambda rows: processor(None, hidden_states=norm(rows))), norm(states))
    assert not processor._forward_pre_hooks
    with pytest.raises(ValueError, match="which state the head"):
        finished(lambda rows: rows)


@pytest.mark.parametrize("kind", [torch.nn.RMSNorm, torch.nn.LayerNorm])
@torch.no_grad()
def test_inner_states_must_lead_to_the_last(kind):
    torch.manual_seed(0)
    norm, earlier = kind(64), torch.randn(16, 64) * torch.rand(16, 1).add(0.5) + torch.randn(16, 1)
    for parameter in norm.parameters():
        parameter.normal_()
    added = torch.randn(16, 64) / 5
    last = norm(earlier + added).bfloat16().float().numpy()
    check_inner_layers((earlier + added).bfloat16().float().numpy(), last)
    for wrong in (earlier, added):  # the layer before, and the layer's own share with no residual
        with pytest.raises(LoadFailed, match="without --layers"):
            check_inner_layers(wrong.numpy(), last)


def test_the_command_passes_vllms_flags_on_and_yields_to_them():
    given = ["serve", "org/model", "-tp", "8", "--layers=-1,20", "--port=9", "--additional-config", '{"a": 1}']
    arguments = vllm_arguments(given)
    assert arguments[:5] == ["serve", "org/model", "-tp", "8", "--port=9"]
    flags = dict(zip(arguments[5::2], arguments[6::2], strict=True))
    assert json.loads(flags["--additional-config"]) == {"a": 1, "lasttoken": [-1, 20]}
    assert "--port" not in flags
    with pytest.raises(SystemExit):
        vllm_arguments(["serve", "org/model", "--worker_cls", "other.Worker"])


def test_another_protocol_or_an_unchecked_vllm_is_refused():
    with pytest.raises(LoadFailed, match=r"9\.0 speaks protocol 3"):
        description.Description.read({"protocol": PROTOCOL + 1, "plugin_version": "9.0"})
    with pytest.raises(LoadFailed, match="needs vLLM"):
        description.Description.read({"protocol": PROTOCOL, "fault": "needs vLLM 0.32"})


def test_a_wrong_url_or_setting_is_named(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        nobody = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(LoadFailed, match=rf"No reply from vLLM at {nobody} .*vllm_wait_seconds"):
            service_on(SMOL, device="auto", vllm_url=nobody.replace("//", "//user:secret@"), vllm_wait_seconds=0)
        for name, value in {"kv_cache_mb": 5, "adapter": "org/lora", "kernels": "torch", "cpu_offload": True}.items():
            with pytest.raises(LoadFailed, match=f"{name} does not apply with vllm_url"):
                service_on(SMOL, device="auto", vllm_url=nobody, **{name: value})
    with served(Settings(data_dir=tmp_path)) as http, pytest.raises(LoadFailed, match="has no lasttoken plugin"):
        service_on(SMOL, device="auto", vllm_url=f"{http.url}/v1/")
    with pytest.raises(InvalidInput, match="vllm_url"):
        parse(Settings, {"vllm_url": "localhost:8001"})
