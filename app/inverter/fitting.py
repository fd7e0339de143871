"""Trains an inverter on some books, chooses on others, and reports on books it never saw."""

from collections.abc import Sequence
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from ..core.errors import Conflict, InvalidInput
from ..core.files import write_manifest
from ..model.text import load_tokenizer
from ..training import checkpoints
from ..training.data import Batch, TensorRows
from ..training.trainer import Callback, Trainer
from .books import Book, Embedder, hold_out, read_books
from .dataset import tokenize_books
from .inverter import WEIGHTS, Inverter, measure
from .network import Network, from_the_end
from .options import InverterOptions
from .report import accuracy_by_steps, held_out_report

REPORT_FORMAT, REPORT_VERSION = "lasttoken inverter report", 1
_MOST_CHUNKS = {"train": None, "validation": 2048, "test": 8192}


def fit_inverter(
    settings: InverterOptions, on_step: Callback, resume: bool, trust_remote_code: bool
) -> dict[str, Any] | None:
    """Saves the inverter and its report. The first process gets the report's summary."""
    books = _split(read_books(settings.dataset), settings)
    origin = books["train"][0].origin
    tokenizer = _tokenizer(origin, settings, trust_remote_code)
    places = settings.max_seq_len or origin.chunk_tokens or 32
    rows = {split: _rows(each, tokenizer, places, _MOST_CHUNKS[split]) for split, each in books.items()}
    train, validation = rows["train"], rows["validation"]

    torch.manual_seed(settings.seed)
    network = Network.fitted_to(train["embedding"], train["tokens"], settings.width, settings.num_layers)
    trainer = _train(network, train, validation, settings, on_step, resume)
    if not trainer.is_main:
        return None

    trainer.restore_best()
    network.cpu()
    by_steps = accuracy_by_steps(network, validation)
    usual = torch.stack(measure(network, validation["embedding"]).aminmax(dim=0)).tolist()
    inverter = Inverter(network, tokenizer.backend_tokenizer, origin, max(by_steps, key=by_steps.__getitem__), usual)
    report = held_out_report(inverter, train, validation, rows["test"], settings.seed) | {
        **origin.without_tokenizer(),
        "splits": {
            split: {"books": [book.name for book in books[split]], "chunks": len(rows[split]["tokens"])}
            for split in books
        },
        "decode_steps": inverter.steps,
        "validation_accuracy_by_steps": {str(steps): accuracy for steps, accuracy in by_steps.items()},
        "validation_losses": trainer.evaluations,
        "alerts": trainer.alerts,
        "settings": settings.model_dump(mode="json"),
    }
    inverter.save(settings.output)
    write_manifest(settings.output / "report.json", REPORT_FORMAT, REPORT_VERSION, report)
    checkpoints.discard(settings.output / "checkpoints", "checkpoint_step_*")
    return _summary(report)


def _split(books: list[Book], settings: InverterOptions) -> dict[str, list[Book]]:
    if len(books) < 3:
        raise InvalidInput(
            f"{settings.dataset} holds too few books, {len(books)}: training, validation and the test need one each"
        )
    rest, test = hold_out(books, settings.val_split)
    train, validation = hold_out(rest, settings.val_split)
    return {"train": train, "validation": validation, "test": test}


def _tokenizer(origin: Embedder, settings: InverterOptions, trust_remote_code: bool) -> Any:
    if settings.tokenizer:
        tokenizer = load_tokenizer(settings.tokenizer, trust_remote_code=trust_remote_code)
        if not tokenizer.is_fast:
            raise InvalidInput(f"tokenizer: {settings.tokenizer} has no tokenizer.json form for the inverter to keep")
    elif origin.tokenizer_json:
        try:
            tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(origin.tokenizer_json))
        except Exception as error:  # the library raises nothing more specific
            raise InvalidInput(f"The tokenizer in {settings.dataset} is damaged: {error}") from None
    else:
        raise InvalidInput(f"{settings.dataset} holds no tokenizer: set tokenizer to its model's Hub id or folder")
    tokenizer.truncation_side = "left"  # a state belongs to the end of its text
    return tokenizer


def _rows(books: Sequence[Book], tokenizer: Any, places: int, most: int | None) -> Batch:
    columns = tokenize_books(books, tokenizer, places)
    rows = {
        "embedding": columns["embedding"],
        "tokens": from_the_end(columns["token_ids"], columns["padding_mask"]),
        "length": (~columns["padding_mask"]).sum(dim=1),
    }
    size = len(rows["tokens"])
    return rows if most is None or size <= most else TensorRows(**rows)[torch.arange(most) * size // most]


def _train(
    network: Network, train: Batch, validation: Batch, settings: InverterOptions, on_step: Callback, resume: bool
) -> Trainer:
    folder = settings.output / "checkpoints"
    config = settings.trainer_config(folder)
    trainer = Trainer(network, TensorRows(**train), TensorRows(**validation), config, [on_step])
    if (settings.output / WEIGHTS).exists() and not (settings.overwrite or checkpoints.newest(folder)):
        raise Conflict(f"{settings.output} holds an inverter and nothing to resume: set overwrite to replace it")
    if settings.overwrite:
        trainer.discard_checkpoints(keep_resumable=resume)
    trainer.train()
    return trainer


def _summary(report: dict[str, Any]) -> dict[str, Any]:
    def headline(scores: dict[str, Any]) -> dict[str, Any]:
        return {
            name: scores[name] for name in ("token_accuracy", "token_accuracy_interval", "verdict") if name in scores
        }

    baselines = {name: headline(scores) for name, scores in report["baselines"].items()}
    return {"test": headline(report["test"]), "baselines": baselines, "alerts": report["alerts"]}
