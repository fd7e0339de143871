from pathlib import Path

import pytest

from lasttoken.core.errors import InvalidInput
from lasttoken.core.settings import Settings
from lasttoken.jobs.admission import confine
from lasttoken.jobs.confinement import ConfinedPaths
from lasttoken.pipelines.context import Context
from lasttoken.pipelines.kinds import KINDS, tokenize

GOOD = {"input_file": "a.txt", "model_id": "org/name"}


def admit(kind, values, context):
    kind.check(settings := confine(kind, values, context), context)
    return settings


@pytest.fixture
def context(tmp_path, monkeypatch):
    for name in ("data/a.txt", "data/sub/b.txt", "data/admin.key", "data/model/tokenizer.json", "listed/c.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("text")
    for name in ("outside", "data-sibling"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "tokenizer.json").write_text("text")
    (tmp_path / "data/leaky").mkdir()
    (tmp_path / "data/leaky/tokenizer.json").symlink_to(tmp_path / "outside/tokenizer.json")
    (tmp_path / "data/door").symlink_to(tmp_path / "outside")
    (tmp_path / "data/dangling_0.pt").symlink_to(tmp_path / "outside/new")
    (tmp_path / "data/rows.jsonl").symlink_to(tmp_path / "listed/c.txt")
    monkeypatch.chdir(tmp_path)
    return Context(Settings(data_dir=Path("data"), allowed_dirs=[tmp_path / "listed"], model="/models/served"))


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        *[
            (field, path, "leads outside")
            for field in ("input_file", "output_prefix", "model_id")
            for path in (
                "../outside",
                "../absent",
                "../data-sibling",
                "{root}/outside",
                "door",
                "door/../outside",
                "leaky",
            )
        ],
        ("input_file", "../*/tokenizer.json", "leads outside"),
        ("input_file", "d*/*.json", "leads outside"),
        ("input_file", "s*/../../outside/*", "leads outside"),
        ("input_file", "admin.*", "the server's own"),
        ("input_file", "a\0", "no NUL"),
        ("input_file", "a" * 300, "200 in each name"),
        ("output_prefix", "{root}/data", "whole folder"),
        ("output_prefix", "../listed", "whole folder"),
        ("output_prefix", "jobs/x", "the server's own"),
        ("output_prefix", "dangling", "leads outside"),
        ("model_id", "outside", "does not exist"),  # it does in the working directory, where transformers would look
        ("model_id", ".", "not a model"),
    ],
)
def test_a_path_that_leaves_is_refused(context, tmp_path, field, value, message):
    with pytest.raises(InvalidInput, match=message):
        admit(tokenize, GOOD | {field: value.format(root=tmp_path), "overwrite": True}, context)


@pytest.mark.parametrize(
    ("field", "value", "expected"),
    [
        ("input_file", "sub/../a.txt", "{root}/data/a.txt"),
        ("input_file", "sub/*.txt", "{root}/data/sub/*.txt"),
        ("input_file", "{root}/listed", "{root}/listed"),
        ("input_file", "rows.jsonl", "{root}/data/rows.jsonl"),
        ("output_prefix", None, "{root}/data/data"),
        ("model_id", "model", "{root}/data/model"),
        ("model_id", "org/name", "org/name"),
        ("model_id", "/models/served", "/models/served"),
    ],
)
def test_a_path_that_stays_is_placed(context, tmp_path, field, value, expected):
    settings = admit(tokenize, GOOD | {field: value and value.format(root=tmp_path)}, context)
    assert str(getattr(settings, field)) == expected.format(root=tmp_path)


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_every_path_and_model_setting_of_every_kind_is_confined(context, kind):
    assert "trust_remote_code" not in kind.settings.model_fields
    for name, field in kind.settings.model_fields.items():
        if "Path" in str(field.annotation) or name in ("model", "model_id", "tokenizer"):
            value = ["../outside"] if "list[" in str(field.annotation) else "../outside"
            with pytest.raises(InvalidInput, match=rf"{name}(\[0\])?: \.\./outside leads outside"):
                kind.parse({name: value}, ConfinedPaths(context.settings))
