import json
import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

import lasttoken
from lasttoken import EndpointHandler
from lasttoken.cli import app
from lasttoken.core import errors
from lasttoken.deploy.export import export_endpoint
from tests.support.random_verifier import write_verifier
from tests.support.stock import TOLERANCE, Stock, difference

PROJECT = Path(__file__).parents[2]
IDS = [100, 200, 300]
# As both hosts do it: by file path, with one positional argument, and without an entry in sys.modules.
HOST = """
import importlib.util, json, sys
folder, bodies = sys.argv[1:]
assert importlib.util.find_spec("lasttoken") is None and importlib.util.find_spec("fastapi") is None
spec = importlib.util.spec_from_file_location("handler", folder + "/handler.py")
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
handler = module.EndpointHandler(folder)
replies = []
for body in json.loads(bodies):
    try:
        replies.append(handler(body))
    except ValueError as error:
        replies.append(str(error))
assert not {"torch", "transformers", "numpy", "pydantic"} & set(sys.modules)
print(json.dumps(replies, allow_nan=False))
"""


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def wheel_install(tmp_path_factory):
    work = tmp_path_factory.mktemp("wheel")
    shutil.copytree(PROJECT / "app", work / "app", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(PROJECT / name, work)
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_wheel('dist')", cwd=work)
    with zipfile.ZipFile(next(work.glob("dist/*.whl"))) as wheel:
        wheel.extractall(work / "site")
    return work / "site"


@pytest.fixture(scope="module")
def repository(wheel_install, tiny_llama, tmp_path_factory):
    """Weights, an export made by the wheel's command, and a verifier. Its files are links, as in a Hub cache."""
    work = tmp_path_factory.mktemp("export")
    folder = Path(shutil.copytree(tiny_llama, work / "repository"))
    handler = EndpointHandler(str(tiny_llama), dtype="float32", kernels="torch")
    reply = handler({"inputs": "Hi", "parameters": {"mode": "embed"}})
    handler.close()
    verifier = write_verifier(work / "lasttoken-data" / "verifiers" / "judge", reply)
    command = [sys.executable, "-B", "-m", "lasttoken", "export-endpoint", folder, "--verifier", "judge"]
    run(*command, cwd=work, env=os.environ | {"PYTHONPATH": str(wheel_install)})
    assert contents(folder / "lasttoken") == contents(wheel_install / "lasttoken")
    for number, name in enumerate(contents(folder)):
        (folder / name).symlink_to((folder / name).rename(work / f"blob{number}"))
    return folder, verifier


def link_requirements(requirements, environment):
    """Stands in for `pip install`: links in what it would install, from the packages that run this test."""
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        requirement = waiting.pop()
        installed = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(installed.version, prereleases=True)
        for extra in {"", *requirement.extras}:
            if (installed.name, extra) not in seen:
                seen.add((installed.name, extra))
                needs = map(Requirement, installed.requires or [])
                waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(installed.locate_file(top))


def exported_handler(folder):
    path = list(sys.path)
    try:
        return runpy.run_path(folder / "handler.py")["EndpointHandler"]
    finally:
        sys.path[:] = path


@pytest.fixture(scope="module")
def host_python(repository, tmp_path_factory):
    """A venv that holds only pip and the exported requirements, so the handler has nothing to download."""
    environment = tmp_path_factory.mktemp("venv")
    venv.create(environment, symlinks=True)
    link_requirements(["pip", *exported_handler(repository[0]).REQUIREMENTS], environment)
    return environment / "bin" / "python"


def test_the_export_runs_as_the_platform_loads_it(repository, host_python, tiny_llama, tmp_path):
    folder, verifier = repository
    bodies = [
        {"inputs": [IDS], "parameters": {"max_new_tokens": 3, "return_token_ids": True}},
        {"inputs": [IDS], "parameters": {"mode": "embed", "verifier": "judge"}},
        {"inputs": "Hi", "parameters": {"max_new_tokens": 2}},
        {"inputs": "Hi", "parameters": {"mode": "embedd"}},
    ]
    env = os.environ | {
        "LASTTOKEN_DTYPE": "float32",
        "LASTTOKEN_KERNELS": "torch",
        "PIP_NO_INDEX": "1",
        "TMPDIR": str(tmp_path),
    }
    output = run(host_python, "-I", "-c", HOST, folder, json.dumps(bodies), cwd=tmp_path, env=env)
    generated, scored, chat, refusal = json.loads(output)

    stock = Stock.of(tiny_llama)
    expected = stock.states(IDS + generated["token_ids"][0])[-1][-1]
    assert difference(generated["hidden"][0], expected) <= TOLERANCE
    assert generated["hit_cap"] == [1]
    assert scored["score"] == pytest.approx(verifier.score(stock.states(IDS)[-1][-1:].numpy()), abs=1e-3)
    assert chat["generated_text"] == chat["generated"][0]
    assert "embedd" in refusal
    assert list(tmp_path.iterdir()) == []


def test_the_host_is_asked_to_install_nothing(repository):
    assert all(line.startswith("#") for line in (repository[0] / "requirements.txt").read_text().splitlines())


def test_an_adapter_travels_with_the_export(tiny_llama, tmp_path):
    torch.manual_seed(0)
    config = LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(tiny_llama, dtype=torch.float32), config).eval()
    adapter, out = tmp_path / "adapter", tmp_path / "out"
    adapted.save_pretrained(adapter)
    (adapter / "adapter_config.json").write_text(
        json.dumps(config.to_dict() | {"init_lora_weights": True}, default=list)
    )
    (adapter / "optimizer.pt").write_text("large")
    assert CliRunner().invoke(app, ["export-endpoint", str(out), "--adapter", str(adapter)]).exit_code == 0
    with pytest.raises(errors.InvalidInput, match="is an adapter itself"):
        export_endpoint(adapter, {}, adapter=str(adapter))
    with pytest.raises(errors.InvalidInput, match=r"has no adapter_config\.json"):
        export_endpoint(out, {}, adapter=str(tiny_llama))
    shutil.rmtree(adapter)

    handler = EndpointHandler(tiny_llama, dtype="float32", kernels="torch", **exported_handler(out).SETTINGS)
    state = handler({"inputs": [IDS], "parameters": {"mode": "embed"}})["hidden"][0]
    handler.close()
    with torch.no_grad():
        expected = adapted(torch.tensor([IDS]), output_hidden_states=True).hidden_states[-1][0, -1]
    assert difference(state, expected) <= TOLERANCE < difference(state, Stock.of(tiny_llama).states(IDS)[-1][-1])
    assert not list(out.rglob("optimizer.pt"))
    export_endpoint(out, {}, overwrite=True)
    assert exported_handler(out).SETTINGS == {} and contents(out / "lasttoken-adapter") == {}


def test_a_verifiers_certificates_travel_with_it_and_all_can_be_read(tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    source.mkdir()
    for name in ("verifier.safetensors", "certificates.json", "report.json"):
        (source / name).write_text(name)
    export_endpoint(out, {"judge": source})
    assert set(map(str, contents(out / "verifiers" / "judge"))) == {"verifier.safetensors", "certificates.json"}
    usual = (source / "report.json").stat().st_mode
    assert {path.stat().st_mode for path in out.rglob("*") if path.is_file()} == {usual}
    (source / "certificates.json").unlink()
    export_endpoint(out, {"judge": source}, overwrite=True)
    assert list(map(str, contents(out / "verifiers" / "judge"))) == ["verifier.safetensors"]


def test_exporting_again_changes_nothing(tmp_path):
    export_endpoint(tmp_path, {})
    stamps = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    export_endpoint(tmp_path, {})
    assert {path: path.stat().st_ino for path in tmp_path.rglob("*")} == stamps


@pytest.mark.parametrize("name", ["handler.py", "requirements.txt", "lasttoken/core/errors.py", "lasttoken/older.py"])
def test_a_file_that_differs_is_replaced_only_on_request(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    export_endpoint(tmp_path, {})
    clean = contents(tmp_path)
    (tmp_path / "lasttoken" / "__main__.py").unlink()
    (tmp_path / name).write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(errors.Conflict, match=f"{name}.*--overwrite"):
        export_endpoint(tmp_path, {})
    assert contents(tmp_path) == before
    export_endpoint(tmp_path, {}, overwrite=True)
    assert contents(tmp_path) == clean


@pytest.mark.parametrize("name", ["lasttoken/notes.txt", "lasttoken", "handler.py/inside"])
def test_what_no_export_made_survives_overwrite(tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(errors.InvalidInput, match=name.split("/")[0]):
        export_endpoint(tmp_path, {}, overwrite=True)
    assert contents(tmp_path) == {Path(name): b"mine"}


def test_the_package_is_not_exported_into_itself(tmp_path, monkeypatch):
    package = shutil.copytree(Path(lasttoken.__file__).parent, tmp_path / "package")
    monkeypatch.setattr("lasttoken.deploy.export._PACKAGE", package)
    with pytest.raises(errors.InvalidInput, match="inside the package"):
        export_endpoint(package / "out", {})


@pytest.mark.parametrize(("name", "message"), [("absent", "No verifier is named absent"), ("../x", "no verifier name")])
def test_a_bad_verifier_stops_the_export(tmp_path, name, message):
    command = ["export-endpoint", str(tmp_path / "out"), "--verifier", name, "--data-dir", str(tmp_path)]
    assert message in str(CliRunner().invoke(app, command).exception)
    assert list(tmp_path.iterdir()) == []
