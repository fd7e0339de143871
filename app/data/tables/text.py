"""A text file, compressed or not, as lines."""

import io
from collections.abc import Iterator
from pathlib import Path

from ...core.compression import DAMAGED, decompressed
from ...core.errors import InvalidInput, TooLarge, one_line

MAX_ROW_CHARACTERS = 2**24


def read_lines(path: Path, encoding: str, longest: int = MAX_ROW_CHARACTERS) -> Iterator[str]:
    number, name = 0, encoding.removesuffix("-sig").upper()
    advice = f"not {name}; save the file as UTF-8, or set encoding"
    try:
        with path.open("rb") as stored, io.TextIOWrapper(decompressed(stored), encoding, "surrogateescape") as file:
            while line := file.readline(longest + 1):
                number += 1
                if len(line) > longest:
                    raise TooLarge(f"{path}, line {number}: longer than the limit of {longest} characters")
                line.encode()
                yield line.removeprefix("\ufeff")  # joined files repeat the BOM
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{path}, line {number}, character {error.start + 1}: {advice}") from None
    except UnicodeError:
        raise InvalidInput(f"{path}, after line {number}: {advice}") from None
    except DAMAGED as error:
        raise InvalidInput(f"{path} cannot be read after line {number}: {one_line(error)}") from None
