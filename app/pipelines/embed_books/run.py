import shutil

from ...inverter.books import write_books
from ...inverter.embedding import BookChunks, probe_model, read_texts
from ..context import Context, JobResult
from ..replies import keeping_replies, replies_folder
from .settings import EmbedBooksSettings


def run(settings: EmbedBooksSettings, context: Context) -> JobResult:
    if len(texts := read_texts(settings.books)) < 3:
        context.warn(f"Found only {len(texts)} of the 3 books that train-inverter needs at least")
    probe, tokenizer = probe_model(context.predict, settings.tokenizer, context.settings)
    chunks = BookChunks(texts, probe, tokenizer, settings.chunk_tokens, settings.max_chunks_per_book)
    if settings.output.exists() and not settings.overwrite:
        chunks.require_same(settings.output)
        shutil.rmtree(replies_folder(settings.output), ignore_errors=True)
    else:
        with keeping_replies(settings.output, context, context.predict) as predict:
            replies = context.map_shards(predict, chunks.requests(), workers=2)
            write_books(settings.output, chunks.with_states(replies, context.progress))
    return JobResult([settings.output], chunks.report())
