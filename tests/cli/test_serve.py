import os
import socket
import subprocess
import sys

import pytest

from lasttoken import Settings
from lasttoken.server.keys import check_exposure


def lasttoken(*arguments, cwd, **env):
    command = [sys.executable, "-m", "lasttoken", *arguments]
    return subprocess.run(command, cwd=cwd, env=os.environ | env, capture_output=True, text=True, timeout=140)


def test_help_lists_every_setting_but_the_keys_and_imports_nothing_heavy(tmp_path):
    run = lasttoken("serve", "--help", cwd=tmp_path, PYTHONPROFILEIMPORTTIME="1")
    absent = {name for name in Settings.model_fields if f"--{name.replace('_', '-')} " not in run.stdout}
    assert absent == {"api_key", "admin_key", "vllm_api_key"}
    imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "transformers", "fastapi", "sklearn"}


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [(["--dtype", "int3"], {}, "dtype"), ([], {"LASTTOKEN_PORT": "many"}, "port")],
)
def test_a_bad_setting_ends_the_start_with_one_line(tmp_path, flags, env, named):
    run = lasttoken("serve", *flags, cwd=tmp_path, **env)
    (line,) = run.stderr.splitlines()
    assert run.returncode == 1 and line.startswith(f"Error: {named}")


def test_a_taken_port_ends_the_start_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        run = lasttoken("serve", "--port", str(port), cwd=tmp_path)
    assert run.returncode == 1
    assert run.stderr == f"Error: Cannot listen on 127.0.0.1 port {port}: Address already in use\n"


def test_an_open_address_needs_a_key_or_the_opt_out(tmp_path):
    run = lasttoken("serve", "--host", "0.0.0.0", "--port", "0", cwd=tmp_path)
    (error,) = run.stderr.splitlines()
    assert run.returncode == 1 and "LASTTOKEN_API_KEY" in error and "--allow-no-key" in error
    for given in ({"api_key": "sesame"}, {"allow_no_key": True}):
        check_exposure("0.0.0.0", Settings(**given))


@pytest.mark.slow
def test_a_missing_model_ends_the_start_with_one_line(tmp_path):
    run = lasttoken("serve", "--port", "0", "--model", "./no-such-model", cwd=tmp_path, HF_HUB_OFFLINE="1")
    listening, error = run.stderr.splitlines()
    assert run.returncode == 1 and "Listening on" in listening
    assert error.startswith("Error: ") and "no-such-model" in error
