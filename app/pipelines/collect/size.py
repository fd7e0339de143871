"""What a store's states will take on the disk, worked out before any is collected."""

import numpy as np
from rich.filesize import decimal

from ...core.errors import TooLarge
from ...core.files import free_bytes
from ...store.states import GREEDY, Manifest, holds_rows
from ..context import Context
from .source import CollectedExamples

_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 8, 200


def state_size(examples: CollectedExamples, context: Context, layers: int, width: int) -> None:
    """Tells the job's watcher, and refuses a store that will not fit."""
    settings = examples.settings
    generated = examples.kinds["generate"] * (settings.n + (settings.sampling_temperature > 0))
    rows = generated + len(examples) - examples.kinds["generate"]
    vector = layers * width * np.dtype(settings.store_dtype).itemsize
    expected = at_most = rows * (vector + examples.has_questions * width * 4)
    if settings.position == "all":
        expected += _given_tokens(examples, context) * vector
        at_most = expected + generated * -(-settings.max_new_tokens // settings.every) * vector

    written = filter(holds_rows, (settings.output, settings.output / GREEDY))  # which is either kept or replaced
    room = free_bytes(settings.output) + sum(
        file.bytes for each in written for file in Manifest.read(each).files.values()
    )
    amount = f"{'at most' if at_most > expected else 'about'} {decimal(at_most)}"
    sentence = f"The states will take {amount}, and the disk has room for {decimal(room)}"
    if expected > room:
        raise TooLarge(f"{sentence}. Keep fewer layers, raise every, or set store_dtype to float16")
    context.status(size=f"{sentence}.", size_bytes=at_most)


def _given_tokens(examples: CollectedExamples, context: Context) -> int:
    """About how many are kept of the texts and answers that the dataset has."""
    lengths, texts, settings = [], list[str](), examples.settings
    for example in examples:
        if example.kind != "generate":
            text = example.question.text if example.answer is None else example.answer
            lengths.append((len(text), example.kind == "answer"))
            texts += [text[:_SAMPLED_CHARACTERS]] if text.strip() and len(texts) < _SAMPLED_TEXTS else []
    if not texts:
        return 0
    reply = context.predict({"inputs": texts, "parameters": {"mode": "embed", "encoding": "base64"}})
    rate = sum(reply["n_tokens"]) / sum(map(len, texts))
    return sum(-(-min(round(length * rate) + ends, settings.max_length) // settings.every) for length, ends in lengths)
