"""A container's limits, from files as each version of cgroups writes them; and a system that is not POSIX."""

import os
import subprocess
import sys

import pytest

from lasttoken.core import system
from lasttoken.model import hardware

V1, V2 = "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc\n2:cpuset:/\n0::/\n", "0::/pod/container\n"
WITHOUT_POSIX = """
import sys
import subprocess  # it looks for Windows by itself
sys.modules["fcntl"] = None
import lasttoken
from lasttoken.cli import main
lasttoken.Client("http://127.0.0.1:1").close()
for command in ("--help", "serve --port 0", "tokenize --input-file a --model-id b", "eval --tasks a --output b"):
    sys.argv[1:] = command.split()
    try:
        main()
    except SystemExit as end:
        print("exit", end.code)
"""


@pytest.fixture
def container(tmp_path, monkeypatch):
    def enter(membership="0::/\n", files=None, cores=64):
        monkeypatch.setattr("joblib.cpu_count", lambda: cores)
        monkeypatch.setattr("threadpoolctl.threadpool_limits", lambda *_: None)
        for name, content in {"membership": membership, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(content)
        monkeypatch.setattr(system, "_CGROUPS", tmp_path)
        monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "membership")
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
        monkeypatch.setattr(os, "environ", {})

    return enter


@pytest.mark.parametrize("cores", [2, 64])
def test_threads_follow_the_quota(container, cores):
    container(cores=cores)
    system.prepare_threads()
    assert os.environ.get("OMP_NUM_THREADS") == (str(cores) if cores < 64 else None)


@pytest.mark.parametrize(
    ("membership", "files", "limit"),
    [
        (V2, {"pod/container/memory.max": "max\n", "pod/memory.max": "4096\n"}, 4096),
        (V1, {"memory/memory.limit_in_bytes": "8192\n"}, 8192),
        (V2, {}, None),
    ],
)
def test_the_memory_limit(container, membership, files, limit):
    container(membership, files)
    assert system.memory_limit() == limit


def test_what_the_operator_has_set_stays_unless_threads_is_given(container):
    container(cores=4)
    os.environ.update(chosen := {"OMP_NUM_THREADS": "3", "OMP_WAIT_POLICY": "ACTIVE"})
    system.prepare_threads()
    assert os.environ == chosen
    system.prepare_threads(8)
    assert os.environ["OMP_NUM_THREADS"] == "8"


def test_torch_follows_the_quota_and_the_setting_though_it_has_loaded(container, monkeypatch):
    container(cores=3)
    chosen = []
    monkeypatch.setattr(hardware.torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(hardware.torch, "set_num_threads", chosen.append)
    monkeypatch.setattr(hardware, "threadpool_limits", lambda threads, _: chosen.append(threads))
    hardware.limit_threads(None)
    hardware.limit_threads(5)
    assert chosen == [3, 3, 5, 5]


def test_without_posix_the_client_works_and_commands_say_what_they_need(tmp_path):
    done = subprocess.run([sys.executable, "-c", WITHOUT_POSIX], capture_output=True, text=True, cwd=tmp_path)
    assert [line for line in done.stdout.splitlines() if line.startswith("exit")] == ["exit 0", *["exit 1"] * 3]
    assert done.stderr.count("needs Linux or macOS") == 3 and "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []
