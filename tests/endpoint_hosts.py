"""Installs each Endpoint host in an environment of its own, and asks it for an answer, a state and a score."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import httpx
from huggingface_hub import InferenceClient
from transformers import AutoModelForCausalLM, AutoTokenizer

from lasttoken import Client, EndpointHandler
from tests.support.models import SMOL
from tests.support.random_verifier import write_verifier
from tests.support.servers import Server, free_port
from tests.support.stock import TOLERANCE, Stock, difference

TOOLKIT = "https://github.com/huggingface/huggingface-inference-toolkit"
QUESTION, ANSWER = "What is the capital of France?", "The capital of France is Paris."
START_SECONDS = 1800


def run(*command, **options):
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def install(environment, venv_options, *packages):
    if not environment.exists():
        run("uv", "venv", "--quiet", *venv_options, environment)
    run("uv", "pip", "install", "--quiet", "--python", environment, *packages)


def toolkit(environment, repository, port, source):
    """As its Dockerfile sets it up, and through its own entrypoint."""
    if source is None and not (source := environment.with_name("toolkit-source")).exists():
        run("git", "clone", "--quiet", "--depth=1", TOOLKIT, source)
    # Up to 0.5.6 its server uses `on_startup`, which Starlette 1 has dropped.
    install(environment, ["--seed", "--python=3.11"], f"{source}[torch,st,diffusers]", "starlette<1")
    variables = {
        "HF_MODEL_DIR": str(repository),
        # The only way to choose its port. No mode but PREDICTION changes anything else.
        "AIP_MODE": "TEST",
        "AIP_HTTP_PORT": str(port),
    }
    shutil.copy(source / "src" / "huggingface_inference_toolkit" / "webservice_starlette.py", environment)
    return ["bash", source / "scripts" / "entrypoint.sh"], variables


def hf_serve(environment, repository, port, _):
    """In an environment without pip, as in its image."""
    install(environment, ["--python=3.12"], "hf-serve==0.2.0")
    flags = ["--model-dir", repository, "--task", "custom", "--host", "127.0.0.1", "--port", str(port)]
    return [environment / "bin" / "hf-serve", *flags], {"TRUST_REMOTE_CODE": "1"}


HOSTS = {"toolkit": toolkit, "hf-serve": hf_serve}


def export(work):
    repository = work / "repository"
    for kind in (AutoModelForCausalLM, AutoTokenizer):
        kind.from_pretrained(SMOL).save_pretrained(repository)
    with closing(EndpointHandler(repository, dtype="float32", kernels="torch")) as handler:
        reply = handler({"inputs": QUESTION, "parameters": {"max_new_tokens": 1}})
    verifier = write_verifier(work / "lasttoken-data" / "verifiers" / "judge", reply)
    run(sys.executable, "-m", "lasttoken", "export-endpoint", repository, "--verifier", "judge", cwd=work)
    return repository, verifier


def check(url, verifier):
    parameters = {"max_new_tokens": 32, "return_token_ids": True, "verifier": "judge"}
    reply = httpx.post(url, json={"inputs": QUESTION, "parameters": parameters}, timeout=600).raise_for_status().json()
    expected = Stock.of(SMOL).states(reply["prompt_token_ids"][0] + reply["token_ids"][0])[-1][-1:].numpy()
    state_error, score_error = (
        difference(reply["hidden"], expected),
        difference(reply["score"], verifier.score(expected)),
    )
    assert reply["generated"] == [ANSWER] and reply["hit_cap"] == [0], reply["generated"]
    assert state_error <= TOLERANCE and score_error <= TOLERANCE, (state_error, score_error)
    with Client(url, progress=False) as client:
        assert client.generate(QUESTION).generated == [ANSWER]
    assert InferenceClient(url, token="unused").text_generation(QUESTION, max_new_tokens=32) == ANSWER
    refusal = httpx.post(url, json={"inputs": "Hi", "parameters": {"mode": "embedd"}}, timeout=600)
    assert refusal.status_code == 400 and "embedd" in refusal.text, refusal.text
    return f"the state differs from stock by {state_error:.1e}, and the score by {score_error:.1e}"


def try_host(name, environments, source, repository, verifier):
    environment, port = environments / name, free_port()
    command, variables = HOSTS[name](environment, repository, port, source)
    packages = run("uv", "pip", "freeze", "--quiet", "--python", environment)
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    env |= {"PATH": f"{environment / 'bin'}:{env['PATH']}", "LASTTOKEN_DTYPE": "float32"}
    with (environment / "server.log").open("w") as log:
        started = time.monotonic()
        process = subprocess.Popen(command, cwd=environment, env=env, stdout=log, stderr=log)
    try:
        server = Server(f"http://127.0.0.1:{port}", process, environment)
        server.wait_until_healthy(START_SECONDS)
        seconds, result = time.monotonic() - started, check(server.url, verifier)
    finally:
        process.terminate()
        process.wait()
    assert "Falling back" not in server.log(), server.log()
    assert run("uv", "pip", "freeze", "--quiet", "--python", environment) == packages, "the host's packages changed"
    print(f"{name}: ready in {seconds:.0f} s; {result}; its packages are unchanged", flush=True)


def main():
    parser = argparse.ArgumentParser(prog="scripts/test-endpoint", description=__doc__)
    parser.add_argument("--host", choices=HOSTS, action="append", help="Default: both.")
    parser.add_argument("--toolkit-source", type=Path, help=f"A checkout to use. Default: a clone of {TOOLKIT}.")
    parser.add_argument("--environments", type=Path, help="A folder that keeps the hosts, 12 GB, for the next run.")
    arguments = parser.parse_args()
    source = arguments.toolkit_source and arguments.toolkit_source.absolute()
    with tempfile.TemporaryDirectory() as work:
        exported = export(Path(work))
        for name in arguments.host or HOSTS:
            try_host(name, Path(arguments.environments or work).absolute(), source, *exported)


if __name__ == "__main__":
    main()
