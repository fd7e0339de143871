"""Reads a corpus of text, JSONL or Parquet files in bounded memory."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from ..core.compression import COMPRESSED, DAMAGED, decompressed, inner_suffix
from ..core.errors import InvalidInput, TooLarge, one_line
from ..core.files import find_files

DELIMITER = "<|end_of_text|>"
BLOCK_BYTES = 2**16
MAX_ROW_CHARACTERS = 2**27
InputFormat = Literal["auto", "text", "jsonl", "parquet"]
_FORMATS = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".parquet": "parquet"}
_PARQUET_ROWS = 64
Fragment = tuple[str, bool]
"""A stretch of a document, not yet stripped, and whether the document ends with it."""


def stream_docs(file_path: str | os.PathLike[str], delimiter: str = DELIMITER) -> Iterator[str]:
    """Each document of a file, folder or glob: whole, stripped, and never empty."""
    parts = []
    for text, ends in Corpus(find_files(Path(file_path)), delimiter).fragments():
        parts.append(text)
        if ends:
            if document := "".join(parts).strip():
                yield document
            parts.clear()


class Corpus:
    def __init__(
        self, files: list[Path], delimiter: str, input_format: InputFormat = "auto", text_field: str = "text"
    ) -> None:
        if not delimiter:
            raise InvalidInput("delimiter: must not be empty")
        self._files = files
        self._delimiter = delimiter.replace("\r\n", "\n").replace("\r", "\n")
        self._input_format = input_format
        self._text_field = text_field
        self.total_bytes = sum(file.stat().st_size for file in files)
        self.bytes_read = 0
        """Like `total_bytes`, as stored: compressed bytes for a compressed file."""
        self.current_file = files[0]

    def fragments(self) -> Iterator[Fragment]:
        """A document ends with its file at the latest."""
        self.bytes_read = 0
        for path in self._files:
            self.current_file = path
            match _FORMATS.get(inner_suffix(path)) if self._input_format == "auto" else self._input_format:
                case "jsonl":
                    yield from self._rows(path)
                case "parquet":
                    yield from self._column(path)
                case _:
                    yield from _split(self._blocks(path), self._delimiter)

    def _blocks(self, path: Path) -> Iterator[str]:
        """Decoded, without a BOM, and with every line ending as a line feed. All before a bad byte is delivered."""
        decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder("utf-8-sig")(), translate=True)
        before, offset, line = self.bytes_read, 0, 1
        with path.open("rb") as stored:
            file = decompressed(stored)
            while True:
                try:
                    block = file.read(BLOCK_BYTES)
                    offset += len(block)
                    self.bytes_read = before + stored.tell()
                    text = decoder.decode(block, final=not block)
                except UnicodeDecodeError as error:
                    good = error.object[: error.start]
                    yield io.IncrementalNewlineDecoder(None, translate=True).decode(
                        _held_return(decoder) + good.decode()
                    )
                    line += good.count(b"\n")
                    byte = offset - len(error.object) + error.start
                    raise InvalidInput(f"{path}, line {line}, byte {byte}: not UTF-8 text ({error.reason})") from None
                except DAMAGED as error:
                    kind = COMPRESSED.get(path.suffix.lower(), "file")
                    raise InvalidInput(f"{path}, near byte {stored.tell()}: damaged {kind} ({error})") from None
                yield text
                line += block.count(b"\n")
                if not block:
                    return

    def _rows(self, path: Path) -> Iterator[Fragment]:
        parts, size, number = [], 0, 1
        for text, ends in _split(self._blocks(path), "\n"):
            parts.append(text)
            size += len(text)
            if size > MAX_ROW_CHARACTERS:
                raise TooLarge(f"{path}, line {number}: longer than the limit of {MAX_ROW_CHARACTERS:,} characters")
            if ends:
                line, parts, size = "".join(parts), [], 0
                if line and not line.isspace():
                    yield self._text_of(line, f"{path}, line {number}"), True
                number += 1

    def _text_of(self, line: str, place: str) -> str:
        try:
            row = json.loads(line, strict=False)
        except (ValueError, RecursionError) as error:
            reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
            raise InvalidInput(f"{place}: not JSON ({reason}); JSONL has one object on each line") from None
        if not isinstance(row, dict):
            raise InvalidInput(f"{place}: not a JSON object; JSONL has one object on each line")
        return self._checked(row[self._key_among(list(row), place)], place)

    def _column(self, path: Path) -> Iterator[Fragment]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        before, size, number = self.bytes_read, path.stat().st_size, 0
        try:
            with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
                key, rows = self._key_among(file.schema_arrow.names, str(path)), file.metadata.num_rows
                for batch in file.iter_batches(_PARQUET_ROWS, columns=[key]):
                    for text in batch.column(0).to_pylist():
                        number += 1
                        self.bytes_read = before + max(size * number // rows, 1)
                        yield self._checked(text, f"{path}, row {number}"), True
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            raise InvalidInput(f"{path}, after row {number}: not readable as Parquet ({one_line(error)})") from None
        self.bytes_read = before + size

    def _key_among(self, names: list[str], place: str) -> str:
        wanted = self._text_field
        keys = [wanted] if wanted in names else [key for key in names if key.strip().casefold() == wanted.casefold()]
        if len(keys) != 1:
            raise InvalidInput(f"{place}: no key {wanted!r} among {names!a:.200}; set text_field")
        return keys[0]

    def _checked(self, text: object, place: str) -> str:
        wanted = self._text_field
        if not isinstance(text, str):
            raise InvalidInput(f"{place}: {wanted!r} must be a string, got {json.dumps(text, default=str):.60}")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidInput(f"{place}: a lone surrogate at character {error.start} of {wanted!r}") from None
        return text


def _held_return(decoder: io.IncrementalNewlineDecoder) -> str:
    """The carriage return that ended the last block, kept back in case a line feed follows."""
    return "\r" if decoder.getstate()[1] & 1 else ""


def _split(blocks: Iterator[str], delimiter: str) -> Iterator[Fragment]:
    """As `str.split` on the whole text: a block's end waits for the next, in case a delimiter starts in it."""
    held = ""
    for block in blocks:
        *endings, rest = (held + block).split(delimiter)
        for ending in endings:
            yield ending, True
        sure = max(len(rest) - len(delimiter) + 1, 0)
        yield rest[:sure], False
        held = rest[sure:]
    yield held, True
