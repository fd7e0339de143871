"""The kernels take other forms on CPUs without AVX-512; any x86 machine can build and run those."""

import os
import subprocess
import sys

import pytest

from lasttoken.model.hardware import cpu_has

PROGRAM = """
import torch
from lasttoken.engine.local.kernels.cpu.layers import PackedMatrices
from lasttoken.engine.local.kernels.cpu.tiles import ROWS
assert ROWS == 6
torch.manual_seed(0)
weight, bias = torch.randn(70, 48).bfloat16(), torch.randn(70)
for dtype, bound in ((torch.float32, 1e-5), (torch.bfloat16, 0.13)):
    linear = PackedMatrices([weight.to(dtype)], bias).linear
    for rows in (0, *range(1, 14), 250):
        inputs = torch.randn(rows, 48).to(dtype)
        torch.testing.assert_close(linear(inputs).float(), inputs.float() @ weight.float().T + bias, atol=bound, rtol=0)
"""


@pytest.mark.skipif(not cpu_has("avx2"), reason="the compiled kernels need AVX2")
def test_products_with_avx2_alone():
    target = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}
    done = subprocess.run([sys.executable, "-c", PROGRAM], env=os.environ | target, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
