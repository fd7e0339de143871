import json
import subprocess
import sys
from typing import Literal

import pytest
import typer
from pydantic import BaseModel
from typer.testing import CliRunner

from lasttoken.cli import app
from lasttoken.cli.options import options_from
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.pipelines.kinds import KINDS
from tests.support.corpora import DELIMITER, small_tokenizer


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
    assert [name for name in kind.settings.model_fields if f"--{name.replace('_', '-')}" not in shown] == []


def test_the_commands_load_without_torch():
    check = "import sys, lasttoken.cli; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"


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
