from functools import partial

from ...corpus.tokenizing import Host, tokenize_corpus
from ...model.text import load_tokenizer
from ..context import Context, JobResult
from .settings import TokenizeSettings


def run(settings: TokenizeSettings, context: Context) -> JobResult:
    tokenizer = load_tokenizer(settings.model_id, trust_remote_code=context.settings.trust_remote_code)
    host = Host(partial(context.map_shards, workers=settings.workers), context.progress, context.status)
    return JobResult(*tokenize_corpus(settings, tokenizer, host, context.resume))
