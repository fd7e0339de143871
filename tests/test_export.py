import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from typer.testing import CliRunner

import lasttoken
from lasttoken import EndpointHandler, errors
from lasttoken.cli import app
from lasttoken.export import export_endpoint
from tests.support.random_verifier import write_verifier
from tests.support.stock import TOLERANCE, Stock, difference

PROJECT = Path(__file__).parents[1]
IDS = [100, 200, 300]
# As both hosts do it: by file path, with one positional argument, and without an entry in sys.modules.
HOST = """
import importlib.util, json, sys
folder, on_path, bodies = sys.argv[1:]
assert importlib.util.find_spec("lasttoken") is None and importlib.util.find_spec("fastapi") is None
if on_path == "True":
    sys.path.insert(0, folder)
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
    handler = EndpointHandler(str(tiny_llama), dtype="float32")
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
    """Stands in for `pip install -r`: links in what it would install, from the packages that run this test."""
    site = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    waiting, seen = [Requirement(line) for line in requirements.read_text().splitlines()], set()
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


@pytest.fixture(scope="module")
def host_python(repository, tmp_path_factory):
    """A venv that holds only the exported requirements. TEST_WITH_PIP=1 really installs them, which takes minutes."""
    environment, requirements = tmp_path_factory.mktemp("venv"), repository[0] / "requirements.txt"
    with_pip = os.environ.get("TEST_WITH_PIP") == "1"
    venv.create(environment, with_pip=with_pip, symlinks=True)
    if with_pip:
        run(environment / "bin" / "pip", "install", "--no-compile", "-r", requirements)
    else:
        link_requirements(requirements, environment)
    return environment / "bin" / "python"


@pytest.mark.parametrize("on_path", [True, False], ids=["as the inference toolkit", "as hf-serve"])
def test_the_export_runs_as_the_platform_loads_it(repository, host_python, tiny_llama, tmp_path, on_path):
    folder, verifier = repository
    bodies = [
        {"inputs": [IDS], "parameters": {"max_new_tokens": 3, "return_token_ids": True}},
        {"inputs": [IDS], "parameters": {"mode": "embed", "verifier": "judge"}},
        {"inputs": "Hi", "parameters": {"max_new_tokens": 2}},
        {"inputs": "Hi", "parameters": {"mode": "embedd"}},
    ]
    env = os.environ | {"LASTTOKEN_DTYPE": "float32"}
    output = run(host_python, "-I", "-c", HOST, folder, on_path, json.dumps(bodies), cwd=tmp_path, env=env)
    generated, scored, chat, refusal = json.loads(output)

    stock = Stock.of(tiny_llama)
    expected = stock.states(IDS + generated["token_ids"][0])[-1][-1]
    assert difference(generated["hidden"][0], expected) <= TOLERANCE
    assert generated["hit_cap"] == [1]
    assert scored["score"] == pytest.approx(verifier.score(stock.states(IDS)[-1][-1:].numpy()), abs=1e-3)
    assert chat["generated_text"] == chat["generated"][0]
    assert "embedd" in refusal
    assert list(tmp_path.iterdir()) == []


def test_exporting_again_changes_nothing(tmp_path):
    export_endpoint(tmp_path, {})
    stamps = {path: path.stat().st_ino for path in tmp_path.rglob("*")}
    export_endpoint(tmp_path, {})
    assert {path: path.stat().st_ino for path in tmp_path.rglob("*")} == stamps


@pytest.mark.parametrize("name", ["handler.py", "requirements.txt", "lasttoken/errors.py", "lasttoken/older.py"])
def test_a_file_that_differs_is_replaced_only_on_request(tmp_path, name):
    (tmp_path / "config.json").write_text("{}")
    export_endpoint(tmp_path, {})
    clean = contents(tmp_path)
    (tmp_path / "lasttoken" / "schemas.py").unlink()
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
    monkeypatch.setattr("lasttoken.export._PACKAGE", package)
    with pytest.raises(errors.InvalidInput, match="inside the package"):
        export_endpoint(package / "out", {})


@pytest.mark.parametrize(("name", "message"), [("absent", "No verifier is named absent"), ("../x", "no verifier name")])
def test_a_bad_verifier_stops_the_export(tmp_path, name, message):
    command = ["export-endpoint", str(tmp_path / "out"), "--verifier", name, "--data-dir", str(tmp_path)]
    assert message in str(CliRunner().invoke(app, command).exception)
    assert list(tmp_path.iterdir()) == []
