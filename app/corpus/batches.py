"""Cuts a corpus into batches of pieces. The pieces depend on the text alone, so a resumed run finds the same ones."""

import zlib
from collections.abc import Iterator
from dataclasses import dataclass

from ..core.errors import InvalidInput, TooLarge
from .documents import Corpus
from .encoder import SEAM_CONTEXT, Encoder, TextPiece

PIECE_CHARACTERS = 2**16
MAX_PIECE_CHARACTERS = 2**22
BATCH_BYTES = 2**21
BATCH_PIECES = 2**15
_SEAM_WINDOW = 2 * SEAM_CONTEXT


@dataclass(frozen=True)
class TextRange:
    """Which of the corpus's pieces a batch holds."""

    start: int = 0
    stop: int = 0
    crc: int = 0
    """Of every piece before `stop`."""


@dataclass(frozen=True)
class Batch:
    pieces: list[TextPiece]
    span: TextRange
    bytes_read: int


class CannotContinue(Exception):
    """Says how an earlier run's output differs from what this one would write."""


def read_batches(corpus: Corpus, encoder: Encoder, first: TextRange) -> Iterator[Batch]:
    """Starts with the batch that an earlier run recorded as `first`, after reading past all that came before it."""
    pieces: list[TextPiece] = []
    count = crc = size = 0

    def batch() -> Batch:
        return Batch(pieces, TextRange(count - len(pieces), count, crc), corpus.bytes_read)

    try:
        for piece in _pieces(corpus, encoder):
            count += 1
            crc = zlib.crc32(b"\xff" * piece.ends, zlib.crc32(piece.text, crc))
            if count <= first.start:
                continue
            pieces.append(piece)
            size += len(piece.text)
            if count == first.stop and crc != first.crc:
                raise CannotContinue("the text that it had read has changed")
            if count >= first.stop and (size >= BATCH_BYTES or len(pieces) >= BATCH_PIECES):
                yield batch()
                pieces, size = [], 0
    except InvalidInput:
        if pieces and count >= first.stop:
            yield batch()
        raise
    if count < first.stop:
        raise CannotContinue("the input has become shorter")
    if pieces:
        yield batch()


def _pieces(corpus: Corpus, encoder: Encoder) -> Iterator[TextPiece]:
    """Stripped documents; a long one is cut at seams, where cutting changes no id."""
    text, lead, begins, seek_from = "", "", True, PIECE_CHARACTERS
    for fragment, ends in corpus.fragments():
        text = fragment.lstrip() if begins and not text else text + fragment
        start = 0
        # Trailing white space may yet turn out to be the document's end, so no seam may rest on it.
        solid = len(text.rstrip())
        while solid >= start + seek_from + _SEAM_WINDOW and seek_from <= MAX_PIECE_CHARACTERS:
            window = start + seek_from
            if seam := encoder.find_seam(text[window : window + _SEAM_WINDOW]):
                yield TextPiece((lead + text[start : window + seam[0]]).encode(), begins, False, lead)
                start, lead, begins, seek_from = window + seam[0], seam[1], False, PIECE_CHARACTERS
            else:
                seek_from += PIECE_CHARACTERS
        if len(text) - start > MAX_PIECE_CHARACTERS + PIECE_CHARACTERS + _SEAM_WINDOW:
            raise TooLarge(
                f"{corpus.current_file}: over {MAX_PIECE_CHARACTERS:,} characters in a row have no place where they "
                f"can be cut without changing their ids, starting at {text[start : start + 40]!r}"
            )
        if not ends:
            text = text[start:]
            continue
        if solid > start:
            yield TextPiece((lead + text[start:solid]).encode(), begins, True, lead)
        text, lead, begins, seek_from = "", "", True, PIECE_CHARACTERS
