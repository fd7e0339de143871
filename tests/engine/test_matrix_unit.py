"""The matrix unit's code on any CPU. A process has one mode, so the modelled instructions run in one of their own."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from lasttoken.model.hardware import cpu_has
from tests.support.models import save_tiny
from tests.support.services import ask, service_on
from tests.support.stock import Stock, difference

if not cpu_has("avx2"):
    pytest.skip("the compiled kernels need AVX2", allow_module_level=True)

from lasttoken.engine.local.kernels.cpu import matrix_unit
from lasttoken.engine.local.kernels.cpu.layers import PackedMatrices

on_the_unit = pytest.mark.skipif(not matrix_unit.IN_USE, reason="runs in test_with_modelled_instructions")


@on_the_unit
def test_on_the_unit_sums_are_added_in_its_order():
    """A product of two bfloat16 values is exact in float32, so numpy's separate steps are the fused ones."""
    torch.manual_seed(0)
    weight, inputs = torch.randn(40, 96).bfloat16(), torch.randn(37, 96).bfloat16()
    terms = (inputs.float()[:, None] * weight.float()).numpy().reshape(37, 40, 3, 16, 2)
    expected = terms.cumsum(3)[..., -1, :].sum(-1).cumsum(-1)[..., -1]
    # The bias takes away what bfloat16 can hold of the first row, which leaves its last bits to be seen.
    bias = -torch.from_numpy(expected[0]).bfloat16().float()
    for _ in range(2):
        found = PackedMatrices([weight], [bias]).linear(inputs)
        assert torch.equal(found, (torch.from_numpy(expected) + bias).bfloat16())
        bias -= found[0].float()


@on_the_unit
def test_on_the_unit_the_lean_step_is_right_and_no_bit_depends_on_the_batch(tmp_path):
    path = save_tiny(tmp_path, "qwen2", intermediate_size=2080)  # its last product has two spans
    texts = [list(range(10 + length, 10 + 2 * length)) for length in (1, 17, 33, 90, 120, 70)]
    with service_on(path, dtype="bfloat16") as service:
        assert service.info()["kernels"] == "lean"
        together = ask(service, texts, mode="embed")["hidden"]
        for index in (0, 1, 3):
            assert ask(service, [texts[index]], mode="embed")["hidden"] == [together[index]]
    exact, rough = Stock.of(path), Stock(path, torch.bfloat16)
    expected = [exact.states(text)[-1][-1] for text in texts]
    ours = np.mean([difference(state, right) for state, right in zip(together, expected, strict=True)])
    theirs = np.mean([difference(rough.states(t)[-1][-1], right) for t, right in zip(texts, expected, strict=True)])
    assert ours <= 1.5 * theirs


@pytest.mark.skipif(matrix_unit.MODE == "modelled", reason="this is that process")
def test_with_modelled_instructions():
    files = [__file__, Path(__file__).with_name("test_cpu_kernels.py")]
    command = [sys.executable, "-m", "pytest", "-q", *files, "-k", "on_the_unit or (bfloat16 and not float32)"]
    done = subprocess.run(command, env=os.environ | {"LASTTOKEN_AMX": "modelled"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    assert "skipped" not in done.stdout


def test_a_cpu_that_has_the_unit_is_not_enough_where_linux_refuses(monkeypatch):
    if cpu_has("amx_bf16"):
        pytest.skip("Linux may grant it here")
    monkeypatch.delenv("LASTTOKEN_AMX", raising=False)
    monkeypatch.setattr(matrix_unit, "FEATURES", ["+amx-tile", "+amx-bf16"])
    assert matrix_unit._mode() == "off"
