"""Reads, tokenizes on all cores, and writes in order."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from functools import partial
from itertools import chain

from ...core.errors import Conflict, InvalidInput
from ...core.files import find_files
from ...corpus.batches import Batch, CannotContinue, Span, read_batches
from ...corpus.documents import Corpus
from ...corpus.encoder import Encoder, Tokens
from ...corpus.output import Output
from ...corpus.tally import cut_windows
from ...corpus.token_files import TokenFiles
from ...model.text import load_tokenizer
from ..context import Context, Result
from .settings import TokenizeSettings


def run(settings: TokenizeSettings, context: Context) -> Result:
    tokenizer = load_tokenizer(settings.model_id, trust_remote_code=context.settings.trust_remote_code)
    encoder = Encoder(tokenizer, settings)
    earlier = set(TokenFiles(settings.output_prefix).existing())
    files = [file for file in find_files(settings.input_file) if file not in earlier]
    if not files:
        raise InvalidInput(f"{settings.input_file} is this job's own output")
    corpus = Corpus(files, settings.delimiter, settings.input_format, settings.text_field)

    with _one_thread_per_batch():
        if context.resume and earlier:
            try:
                return _tokenize(settings, context, corpus, encoder, Output(settings, encoder, continuing=True))
            except CannotContinue as reason:
                if not settings.overwrite:
                    message = f"{settings.output_prefix} cannot be resumed: {reason}. Set overwrite to start again"
                    raise Conflict(message) from None
        return _tokenize(settings, context, corpus, encoder, Output(settings, encoder, continuing=False))


def _tokenize(settings: TokenizeSettings, context: Context, corpus: Corpus, encoder: Encoder, output: Output) -> Result:
    writer, tally = output.writer, output.writer.checkpoint.before
    batches = read_batches(corpus, encoder, writer.checkpoint.span)
    encoded = context.map_shards(partial(_encode, encoder), batches, settings.workers)
    if (first := next(encoded, None)) is None:
        raise InvalidInput(f"{settings.input_file} holds no text")
    _, bytes_read, tokens = first
    estimate = output.check_room(cut_windows(output.windowing, tally, tokens)[1], corpus.total_bytes / bytes_read)
    context.status(estimated_bytes=estimate)

    with closing(writer):
        output.open()
        try:
            for span, bytes_read, tokens in chain([first], encoded):
                windows, after = cut_windows(output.windowing, tally, tokens)
                writer.write(span, tally, tokens, windows)
                tally = after
                output.save_if_due()
                context.progress(bytes_read, corpus.total_bytes, "bytes")
        except BaseException:
            with suppress(OSError):
                output.save()
            raise
        output.finish(tally)
    context.progress(corpus.total_bytes, corpus.total_bytes, "bytes")

    paths = [settings.output_prefix.with_name(entry["name"]) for entry in writer.entries]
    report = {
        "documents": tally.documents,
        "tokens": tally.tokens,
        "windows": tally.windows,
        "input_bytes": corpus.total_bytes,
        "output_bytes": sum(entry["bytes"] for entry in writer.entries),
    }
    return Result([*paths, output.files.manifest], report)


def _encode(encoder: Encoder, batch: Batch) -> tuple[Span, int, Tokens]:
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
