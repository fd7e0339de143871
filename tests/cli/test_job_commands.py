import json
import subprocess
import sys
from typing import Literal

import pytest
import typer
from pydantic import BaseModel
from typer.testing import CliRunner

from lasttoken import StateStore
from lasttoken.cli import app
from lasttoken.cli.options import options_from
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.pipelines.kinds import KINDS
from tests.support.corpora import DELIMITER, small_tokenizer
from tests.support.random_verifier import write_verifier
from tests.support.stores import ORIGIN, planted, write_store


class Example(BaseModel):
    size: int = 3
    chat: bool = True
    mode: Literal["a", "b"] = "a"
    layers: list[int] = []
    stop: list[str] = []
    columns: dict[str, str] = {}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], {}),
        (["--size", "0", "--no-chat", "--mode", "b"], {"size": 0, "chat": False, "mode": "b"}),
        (["--layers", "1,-2", "--layers", "3", "--stop", "a,b"], {"layers": [1, -2, 3], "stop": ["a,b"]}),
        (["--columns", '{"a": "b"}'], {"columns": {"a": "b"}}),
    ],
)
def test_a_command_gets_just_the_options_given(flags, expected):
    example = typer.Typer()

    @example.command()
    @options_from(Example)
    def show(**values):
        print(Example(**values).model_dump_json(exclude_unset=True))

    assert json.loads(CliRunner().invoke(example, flags).stdout) == expected


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_setting_is_a_flag(kind):
    shown = CliRunner().invoke(app, [kind.name, "--help"]).stdout
    assert [name for name in kind.settings.model_fields if f"--{name.replace('_', '-')}" not in shown] == (
        ["input_file"] if kind.name == "answer" else []  # its argument
    )


def imported_by(*arguments):
    script = "import sys, atexit, lasttoken.cli; atexit.register(lambda: print(*sys.modules)); lasttoken.cli.main()"
    return subprocess.check_output([sys.executable, "-c", script, *map(str, arguments)], text=True).split()


def test_a_command_imports_only_what_it_needs(tmp_path):
    assert not {"torch", "transformers", "numba", "sklearn"}.intersection(imported_by("--help"))
    assert not {"lasttoken.pipelines.kinds", "lasttoken.cli.answer", "httpx"}.intersection(
        imported_by("serve", "--help")
    )
    store = write_store(tmp_path / "store", *planted(groups=40)[:2])
    (tmp_path / "labels.csv").write_text(f"id,label\n{StateStore(store).samples[0].id},1\n")
    labels = ["--labels-file", tmp_path / "labels.csv"]
    assert "torch" not in imported_by("relabel", "--store", store, "--output", tmp_path / "new", *labels)
    write_verifier(tmp_path / "verifiers/judge", ORIGIN | {"hidden": [[1] * 12]})
    assert "torch" not in imported_by(
        "evaluate-verifier", "--store", store, "--verifiers", "judge", "--data-dir", tmp_path
    )


def test_tokenize_runs_with_no_server_and_in_the_first_process_only(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    small_tokenizer().save_pretrained(".")
    (tmp_path / "corpus.txt").write_text(f"a cat{DELIMITER}a dog")
    command = ["tokenize", "--input-file", "corpus.txt"]

    assert CliRunner().invoke(app, command, env={"RANK": "1"}).exit_code == 0
    assert not list(tmp_path.glob("data*"))
    ran = CliRunner().invoke(app, command, env={"RANK": "0"})
    assert json.loads(ran.stdout)["report"]["documents"] == 2
    assert "100%" in ran.stderr
    assert (tmp_path / "data_0.pt").is_file()
    assert isinstance(CliRunner().invoke(app, command).exception, Conflict)


def test_a_model_setting_beside_a_url_is_refused():
    with pytest.raises(InvalidInput, match="dtype cannot be set"):
        KINDS["collect"](url="http://127.0.0.1:1", dtype="float32")
