import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

pytest.importorskip("triton")

# The least of any card since sm_80: the L4, A10 and RTX cards have this much.
SHARED_BYTES = 99 * 1024


def test_every_kernel_compiles_for_both_targets_and_only_once_for_all_steps(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-m", "tests.gpu.compiling"], Path(__file__).parents[2]
    lines = subprocess.check_output(command, env=environment, cwd=root, text=True).splitlines()
    built = [json.loads(line) for line in lines]
    # For each of two shapes: prefill and decode, and a merge. A convolution has a form for each too.
    expected = {"attend": 4, "merge": 2, "_convolve": 2, "_recur": 1, "_scan": 1, "_rms_norm": 1}
    for target in ("sm_80", "sm_90"):
        assert Counter(each["kernel"] for each in built if each["target"] == target) == expected
    assert all(each["binary_bytes"] and each["shared_bytes"] <= SHARED_BYTES for each in built)
