"""Books as tensors: tokenized once, and split by book."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pydantic import AliasChoices, BaseModel, Field
from torch.utils.data import DataLoader

from ..core.errors import InvalidInput
from ..core.strict import parse
from ..model.text import load_tokenizer
from ..training.data import Batch, TensorRows
from .books import Book, hold_out, read_books

_TEXTS_PER_CALL = 8192  # a tokenizer's full output is many times the size of the ids


def tokenize_books(books: Sequence[Book], tokenizer: Any, max_seq_len: int) -> Batch:
    """Padded on the right. A longer text is cut on the tokenizer's `truncation_side`."""
    if max_seq_len < 1:
        raise InvalidInput(f"max_seq_len must be at least 1, not {max_seq_len}")
    texts = [text for book in books for text in book.chunks_text]
    pad = next((each for each in (tokenizer.pad_token_id, tokenizer.eos_token_id) if each is not None), 0)
    token_ids = []
    lengths: list[int] = []
    for start in range(0, len(texts), _TEXTS_PER_CALL):
        part = texts[start : start + _TEXTS_PER_CALL]
        rows = tokenizer(part, add_special_tokens=False, truncation=True, max_length=max_seq_len)["input_ids"]
        token_ids.append(torch.tensor([row + [pad] * (max_seq_len - len(row)) for row in rows]))
        lengths += map(len, rows)
    return {
        "token_ids": torch.cat(token_ids),
        "embedding": torch.cat([book.embeddings for book in books]),
        # From the lengths, never from the ids: the pad token is often the end token, which a text may hold.
        "padding_mask": torch.arange(max_seq_len) >= torch.tensor(lengths)[:, None],
    }


class EmbeddingInversionDataset(TensorRows):
    """Items hold `token_ids` (int64), `embedding` (float32) and `padding_mask` (True on padding).

    The last `val_split` of the books, at least one, are the validation set.
    """

    def __init__(
        self,
        pt_file_path: str | Path,
        tokenizer: Any,
        max_seq_len: int = 32,
        val: bool = False,
        val_split: float = 0.01,
    ) -> None:
        training, validation = hold_out(read_books(pt_file_path), val_split)
        super().__init__(**tokenize_books(validation if val else training, tokenizer, max_seq_len))


class _Data(BaseModel):
    data_dir: Path
    val_split: float = 0.01


class _Training(BaseModel):
    batch_size: int = Field(16, ge=1)
    num_workers: int = Field(0, ge=0)


class _Model(BaseModel):
    encoder_model: str = Field(validation_alias=AliasChoices("encoder_model", "encoder_model_name"))
    max_seq_len: int = 32
    trust_remote_code: bool = False


class _Config(BaseModel):
    """Other keys are left alone: the same dict usually configures the caller's own model."""

    data: _Data
    training: _Training = _Training()
    model: _Model


def create_dataloaders(config: Mapping[str, Any]) -> tuple[DataLoader[Batch], DataLoader[Batch]]:
    """The training loader, shuffled and without a last partial batch, and the validation loader."""
    parsed = parse(_Config, config)
    splits = hold_out(read_books(parsed.data.data_dir), parsed.data.val_split)
    tokenizer = load_tokenizer(parsed.model.encoder_model, trust_remote_code=parsed.model.trust_remote_code)
    training, validation = (TensorRows(**tokenize_books(each, tokenizer, parsed.model.max_seq_len)) for each in splits)
    size, workers = parsed.training.batch_size, parsed.training.num_workers
    if len(training) < size:
        raise InvalidInput(f"training.batch_size is {size}, but there are only {len(training)} chunks to train on")
    return (
        DataLoader(training, size, shuffle=True, drop_last=True, num_workers=workers),
        DataLoader(validation, size, num_workers=workers),
    )
