"""States here are made from their texts by a fixed linear map, so an inverter that works must recover them."""

import base64
import json
import shutil

import numpy as np
import pytest
import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from typer.testing import CliRunner

from lasttoken.cli import invert as invert_command
from lasttoken.core.errors import Conflict, InvalidInput
from lasttoken.inverter.books import Book, Embedder, write_books
from lasttoken.inverter.inverter import WEIGHTS, Inverter
from lasttoken.pipelines.context import Watcher
from lasttoken.pipelines.kinds import train_inverter

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox", "gnu", "hen", "ibis", "jay"]
CODES = torch.randn(4, len(WORDS), 48, generator=torch.Generator().manual_seed(0))
QUICK = {"width": 32, "num_layers": 1, "batch_size": 64, "warmup_steps": 5, "learning_rate": 0.01, "device": "cpu"}


def state(text):
    return 3 + sum(CODES[place, WORDS.index(word)] for place, word in enumerate(text.split()[::-1][:4]))


def write_dataset(path, books=4, informative=True):
    tokenizer = Tokenizer(models.WordLevel({word: 7 + index for index, word in enumerate(WORDS)}, "ant"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    origin = Embedder(
        model="zoo", fingerprint="f00", dtype="float32", chunk_tokens=4, tokenizer_json=tokenizer.to_str()
    )
    random, made = np.random.default_rng(0), []
    for number in range(books):
        texts = [" ".join(random.choice(WORDS, random.integers(3, 7))) for _ in range(400)]
        states = torch.stack([state(text) for text in (texts if informative else random.permutation(texts))])
        made.append(Book(f"{number}.txt", texts, states, origin))
    write_books(path, made)
    return path


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("zoo") / "zoo.pt")


@pytest.fixture(scope="module")
def trained(dataset):
    train_inverter(dataset=dataset, output=dataset.parent / "inverter", **QUICK)
    return dataset.parent / "inverter"


def invert(*arguments, stdin=None):
    app = typer.Typer()
    invert_command.register(app)
    return CliRunner().invoke(app, list(map(str, arguments)), input=stdin, catch_exceptions=False)


def test_the_report_is_about_an_unseen_book_and_beats_every_baseline(trained):
    report = json.loads((trained / "report.json").read_text())

    books = {split: each["books"] for split, each in report["splits"].items()}
    assert books == {"train": ["0.txt", "1.txt"], "validation": ["2.txt"], "test": ["3.txt"]}
    assert report["test"]["token_accuracy_interval"][0] > 0.95
    assert report["test"]["exact_match"] > 0.9
    accuracies = {name: each["token_accuracy"] for name, each in report["baselines"].items()}
    expected = {"most_frequent_token": 0.1, "shuffled_vectors": 0.1, "nearest_neighbour": 0.78}
    assert accuracies == pytest.approx(expected, abs=0.05)
    assert {each["verdict"] for each in report["baselines"].values()} == {"inverter wins"}


def test_states_that_say_nothing_score_as_chance(tmp_path):
    dataset = write_dataset(tmp_path / "noise.pt", informative=False)
    report = train_inverter(dataset=dataset, output=tmp_path / "inverter", **QUICK, num_epochs=3, fp16=True).report

    assert report["test"]["token_accuracy"] < 0.13
    assert report["baselines"]["shuffled_vectors"]["verdict"] == "no clear winner"


def test_a_stopped_run_shows_its_losses_and_resumes_to_the_same_inverter(dataset, trained, tmp_path):
    class StopsAtStep100(Watcher):
        def status(self, values):
            if values["step"] == 100:
                raise KeyboardInterrupt(*values["losses"])

    settings = {"dataset": dataset, "output": tmp_path, "save_every_n_steps": 40, **QUICK}
    with pytest.raises(KeyboardInterrupt, match="l_tokens"):
        train_inverter(**settings, watcher=StopsAtStep100())
    with pytest.raises(Conflict, match="other seed"):
        train_inverter(**settings, resume=True, seed=1)
    train_inverter(**settings, resume=True)

    assert (tmp_path / WEIGHTS).read_bytes() == (trained / WEIGHTS).read_bytes()


def test_an_inverter_is_replaced_only_on_request_and_only_by_a_run_that_succeeds(dataset, trained, tmp_path):
    output = shutil.copytree(trained, tmp_path / "copy")
    settings = {"dataset": dataset, "output": output, **QUICK, "num_epochs": 1}
    with pytest.raises(Conflict):
        train_inverter(**settings)
    with pytest.raises(InvalidInput, match="Training stopped"):
        train_inverter(**settings | {"learning_rate": 1e30}, overwrite=True)
    with pytest.raises(Conflict):
        train_inverter(**settings, resume=True)
    assert (output / WEIGHTS).read_bytes() == (trained / WEIGHTS).read_bytes()

    train_inverter(**settings, overwrite=True)
    assert (output / WEIGHTS).read_bytes() != (trained / WEIGHTS).read_bytes()


def test_too_few_books_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InvalidInput, match="too few books, 2"):
        train_inverter(dataset=write_dataset(tmp_path / "two.pt", books=2), output=tmp_path / "inverter")
    assert not (tmp_path / "inverter").exists()


def test_a_plain_dataset_needs_its_tokenizer_named(tmp_path, tiny_llama):
    torch.save([{"chunks_text": ["A cat.", "A dog ran."], "embeddings": torch.eye(2)}] * 3, tmp_path / "plain.pt")
    settings = {"dataset": tmp_path / "plain.pt", "output": tmp_path / "inverter", **QUICK, "num_epochs": 60}
    with pytest.raises(InvalidInput, match="set tokenizer"):
        train_inverter(**settings)

    train_inverter(**settings, tokenizer=str(tiny_llama), max_seq_len=5)
    assert Inverter.load(tmp_path / "inverter").invert(np.eye(2)) == ["A cat.", "A dog ran."]


def test_invert_reads_each_form_of_vector(trained, tmp_path):
    states = torch.stack([state("jay hen cat dog ant bee"), state("fox eel gnu")]).numpy()
    np.save(tmp_path / "states.npy", states)
    encoded = [base64.b64encode(row.tobytes()).decode() for row in states]
    (tmp_path / "saved.json").write_text(json.dumps(states.tolist(), indent=1), "utf-8-sig", newline="\r\n")

    for result in (
        invert(trained, tmp_path / "states.npy"),
        invert(trained, tmp_path / "saved.json"),
        invert(trained, stdin=json.dumps({"hidden": states.tolist(), "fingerprint": "f00"})),
        invert(trained, "-", stdin=json.dumps({"hidden": encoded})),
    ):
        assert (result.stdout, result.stderr) == ('"cat dog ant bee"\n"fox eel gnu"\n', "")
    assert invert(trained, stdin=json.dumps(states[1].tolist())).stdout == '"fox eel gnu"\n'


@pytest.mark.parametrize(
    ("vectors", "cause"),
    [
        ({"hidden": [[0.0] * 48], "fingerprint": "ba4", "model": "farm"}, "from 'farm'.*different model, 'zoo'"),
        ({"hidden": [[0.0] * 48], "final_norm": False}, "before the final norm"),
        ({"error": "Queue is full"}, "no hidden states.*Queue is full"),
        ([0.0] * 768, r"\[1, 768\].*48 numbers, from zoo"),
        ([[0.0] * 48, [0.0]], "all of one length"),
        ([[0.0] * 48, [float("nan")] * 48], "Vector 2 is not finite"),
        (["0.5"] * 48, "numbers alone"),
        ([], "numbers alone"),
    ],
)
def test_invert_refuses_vectors_it_cannot_read(trained, vectors, cause):
    with pytest.raises(InvalidInput, match=cause):
        invert(trained, stdin=json.dumps(vectors))


def test_a_bare_vector_unlike_the_training_states_gets_a_warning(trained):
    usual = state("fox eel gnu")
    vectors = torch.stack([usual, usual / usual.norm(), usual.flip(0)])
    assert "2 of 3 vectors are unlike" in invert(trained, stdin=json.dumps(vectors.tolist())).stderr


def test_a_newer_or_damaged_inverter_is_refused(trained, tmp_path):
    content = (trained / WEIGHTS).read_bytes()
    (tmp_path / WEIGHTS).write_bytes(content.replace(b'{\\"version\\": 1', b'{\\"version\\": 2'))
    with pytest.raises(InvalidInput, match="format version 2"):
        Inverter.load(tmp_path)
    (tmp_path / WEIGHTS).write_bytes(content[:-9])
    with pytest.raises(InvalidInput, match="is not a lasttoken inverter"):
        Inverter.load(tmp_path)
