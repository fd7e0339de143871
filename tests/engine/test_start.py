"""A check is remembered for exactly one model, and weights take memory only while they are used."""

import json
import os
import subprocess
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from lasttoken.core.errors import LoadFailed
from lasttoken.engine.local.runners import choice, lean
from lasttoken.model import hardware, notes
from lasttoken.model.hardware import cpu_has
from lasttoken.model.loading import Checkpoint, ModelSource
from lasttoken.model.weights import Widened, as_stored, mapped_tensors, widened_on_use
from tests.support.models import save_tiny
from tests.support.services import ask, assert_exact_states, service_on
from tests.support.stock import Stock

pytestmark = pytest.mark.skipif(not cpu_has("avx2"), reason="the compiled kernels need AVX2")
TEXTS = [list(range(6, 60)), [7, 8, 9]]


@pytest.fixture
def checks(monkeypatch):
    """One entry for each parity check that has run."""
    ran, check = [], choice.Parity.check
    monkeypatch.setattr(choice.Parity, "check", lambda *given, **named: ran.append(1) or check(*given, **named))
    return ran


def answer(path, **settings):
    with service_on(path, **settings) as service:
        return ask(service, TEXTS, max_new_tokens=3) | {"kernels": service.info()["kernels"]}


def narrow(path, keep=()):
    """Stores the model in bfloat16, as most are."""
    tensors = load_file(f"{path}/model.safetensors")
    tensors = {name: each if name.endswith(keep) else each.bfloat16() for name, each in tensors.items()}
    save_file(tensors, f"{path}/model.safetensors")
    return path


@pytest.mark.parametrize("name", ["llama", "gemma3", "phi3", "lean_hybrid"])
def test_a_second_start_checks_nothing_and_gives_the_same_bits(name, tmp_path, checks):
    path = narrow(save_tiny(tmp_path, name, tie_word_embeddings=name in ("gemma3", "phi3")))
    first, second = answer(path), answer(path)
    assert first["kernels"] == "lean" and len(checks) == 1
    assert (first["hidden"], first["fingerprint"]) == (second["hidden"], second["fingerprint"])
    assert_exact_states(second, Stock.of(path))


def test_a_second_start_imports_no_transformers_model(tmp_path):
    path = save_tiny(tmp_path, "llama")
    answer(path)
    program = (
        "import sys; from lasttoken.core.settings import Settings; from lasttoken.service import Service\n"
        "Service(Settings(model=sys.argv[1], dtype='float32', device='cpu')).close()\n"
        "print(sorted({'transformers.modeling_utils', 'torch._dynamo', 'sympy', 'sklearn'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program, path], text=True).strip() == "[]"


def test_whatever_differs_is_checked_again(tmp_path, checks, monkeypatch):
    path = save_tiny(tmp_path, "llama")
    first, before = answer(path), (tmp_path / "model.safetensors").stat()

    save_tiny(tmp_path, "llama", edit=lambda model: model.model.layers[0].mlp.up_proj.weight.mul_(2))
    os.utime(tmp_path / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = answer(path)
    assert len(checks) == 2 and edited["fingerprint"] != first["fingerprint"]
    assert_exact_states(edited, Stock(path))

    monkeypatch.setattr(notes, "_version", lambda library: "next")
    answer(path)
    assert len(checks) == 3

    embedded = lean.LeanRunner._embedded  # a machine that computes otherwise than it did
    monkeypatch.setattr(lean.LeanRunner, "_embedded", lambda runner, tokens: embedded(runner, tokens) + 1)
    broken = answer(path)
    assert broken["kernels"] == "compiled"
    assert_exact_states(broken, Stock(path))


def test_notes_that_cannot_be_read_or_written_cost_only_time(tmp_path, checks, monkeypatch):
    path = save_tiny(tmp_path / "model", "llama")
    monkeypatch.setattr(notes.constants, "HF_ASSETS_CACHE", str(tmp_path / "notes"))
    first = answer(path)
    for note in (tmp_path / "notes" / "lasttoken").iterdir():
        note.write_bytes(note.read_bytes()[:100])
    assert answer(path)["hidden"] == first["hidden"]
    monkeypatch.setattr(notes.constants, "HF_ASSETS_CACHE", f"{path}/config.json")
    assert answer(path)["hidden"] == first["hidden"] and len(checks) == 3


@pytest.mark.parametrize(("name", "kernels"), [("gemma3", "auto"), ("hybrid_moe", "auto"), ("gemma2", "torch")])
def test_float32_rounds_nothing_and_widens_no_matrix_at_load(name, kernels, tmp_path):
    """Gemma's scale of its embeddings, and the tensors that are stored in float32, have no bfloat16 value."""

    def fine(model):
        for layer in model.model.layers:
            layer.input_layernorm.weight.add_(1e-3)

    path = narrow(save_tiny(tmp_path, name, edit=fine, hidden_size=96), keep=("input_layernorm.weight",))
    model = Checkpoint(ModelSource(path, dtype="float32", device="cpu")).load()
    model(torch.tensor([TEXTS[1]]))
    for weight in (model.model.embed_tokens.weight, model.lm_head.weight):
        assert (weight.dtype, as_stored(weight).dtype) == (torch.float32, torch.bfloat16)
    assert_exact_states(answer(path, kernels=kernels), Stock.of(path))


def test_float32_needs_room_only_for_what_it_widens(tmp_path, monkeypatch):
    path = narrow(save_tiny(tmp_path, "llama"))
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    size = (tmp_path / "model.safetensors").stat().st_size
    monkeypatch.setattr(hardware, "free_bytes", lambda _: size)
    assert answer(path)["kernels"] == "lean"
    free = iter([size])  # and none once it has loaded
    monkeypatch.setattr(hardware, "free_bytes", lambda _: next(free, 0))
    with pytest.raises(LoadFailed, match="does not fit"):
        answer(path, runner="stock")


def test_a_write_to_a_narrow_matrix_is_kept():
    matrix = widened_on_use(torch.ones(4, 4, dtype=torch.bfloat16))
    alias = matrix.detach()
    matrix.T[0].div_(3)
    assert isinstance(alias, Widened)
    assert torch.equal(torch.nn.functional.linear(torch.eye(4), alias)[0], torch.ones(4) / 3)


def test_a_dropped_tensor_gives_its_pages_back_and_spares_its_neighbours(tmp_path):
    size = 2**23
    save_file({name: torch.full([size + 1], float(n)) for n, name in enumerate("abc")}, tmp_path / "weights")
    tensors = mapped_tensors([tmp_path / "weights"])
    tensors["a"][-1] = tensors["c"][0] = 7
    assert tensors["b"].min() == 1
    resident = psutil.Process().memory_info().rss
    del tensors["b"]
    assert resident - psutil.Process().memory_info().rss > 0.9 * 4 * size
    assert tensors["a"][-1] == tensors["c"][0] == 7
