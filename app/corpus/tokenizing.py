"""Reads, tokenizes on all cores, and writes in order."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import Conflict, InvalidInput
from ..core.files import find_files
from .batches import Batch, CannotContinue, TextRange, read_batches
from .documents import Corpus
from .encoder import Encoder, Tokens
from .options import TokenizeOptions
from .output import Output
from .tally import cut_windows
from .token_files import TokenFiles

Written = tuple[list[Path], dict[str, Any]]
"""The files, and the counts."""


class Host(NamedTuple):
    """What runs the work, and hears how it goes."""

    map: Callable[..., Iterator[Any]]  # as the built-in, on any number of cores
    progress: Callable[[float, float, str], None]
    status: Callable[..., None]


def tokenize_corpus(settings: TokenizeOptions, tokenizer: Any, host: Host, resume: bool) -> Written:
    encoder = Encoder(tokenizer, settings)
    earlier = set(TokenFiles(settings.output_prefix).existing())
    files = [file for file in find_files(settings.input_file) if file not in earlier]
    if not files:
        raise InvalidInput(f"{settings.input_file} is this job's own output")
    corpus = Corpus(files, settings.delimiter, settings.input_format, settings.text_field)

    with _one_thread_per_batch():
        if resume and earlier:
            try:
                return _tokenize(settings, host, corpus, encoder, Output(settings, encoder, continuing=True))
            except CannotContinue as reason:
                if not settings.overwrite:
                    message = f"{settings.output_prefix} cannot be resumed: {reason}. Set overwrite to start again"
                    raise Conflict(message) from None
        return _tokenize(settings, host, corpus, encoder, Output(settings, encoder, continuing=False))


def _tokenize(settings: TokenizeOptions, host: Host, corpus: Corpus, encoder: Encoder, output: Output) -> Written:
    writer, tally = output.writer, output.writer.checkpoint.before
    batches = read_batches(corpus, encoder, writer.checkpoint.span)
    encoded = host.map(partial(_encode, encoder), batches)
    if (first := next(encoded, None)) is None:
        raise InvalidInput(f"{settings.input_file} holds no text")
    _, bytes_read, tokens = first
    estimate = output.check_room(cut_windows(output.windowing, tally, tokens)[1], corpus.total_bytes / bytes_read)
    host.status(estimated_bytes=estimate)

    with closing(writer):
        output.open()
        try:
            for span, bytes_read, tokens in chain([first], encoded):
                windows, after = cut_windows(output.windowing, tally, tokens)
                writer.write(span, tally, tokens, windows)
                tally = after
                output.save_if_due()
                host.progress(bytes_read, corpus.total_bytes, "bytes")
        except BaseException:
            with suppress(OSError):
                output.save()
            raise
        output.finish(tally)
    host.progress(corpus.total_bytes, corpus.total_bytes, "bytes")

    paths = [settings.output_prefix.with_name(entry["name"]) for entry in writer.entries]
    report = {
        "documents": tally.documents,
        "tokens": tally.tokens,
        "windows": tally.windows,
        "input_bytes": corpus.total_bytes,
        "output_bytes": sum(entry["bytes"] for entry in writer.entries),
    }
    return [*paths, output.files.manifest], report


def _encode(encoder: Encoder, batch: Batch) -> tuple[TextRange, int, Tokens]:
    return batch.span, batch.bytes_read, encoder.encode(batch.pieces)


@contextmanager
def _one_thread_per_batch() -> Iterator[None]:
    """Turns off the tokenizers library's own pool, so that `workers` is the number of cores in use."""
    name = "TOKENIZERS_PARALLELISM"
    if name in os.environ:
        yield
        return
    os.environ[name] = "false"
    try:
        yield
    finally:
        os.environ.pop(name, None)
