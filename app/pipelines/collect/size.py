"""What a store's states will take on the disk, worked out before any is collected."""

from dataclasses import dataclass
from itertools import islice

import numpy as np
from rich.filesize import decimal

from ...core.errors import TooLarge
from ...core.files import free_bytes
from ...data.examples import read_examples
from ..context import Context
from .batches import sample_count
from .settings import CollectSettings

_SAMPLED_TEXTS, _SAMPLED_CHARACTERS = 8, 200


@dataclass(frozen=True)
class Size:
    expected: int  # bytes
    at_most: int  # were every generated answer as long as the cap allows

    @classmethod
    def of(cls, settings: CollectSettings, context: Context, layers: int, width: int) -> "Size":
        every = settings.every if settings.position == "all" else 0
        greedy = int(settings.sampling_temperature > 0)
        tokens_per_character = _tokens_per_character(settings, context) if every else 0
        rows = prompts = given_tokens = generated = 0
        for example in read_examples(settings):
            count = sample_count(example, settings) + (greedy if example.kind == "generate" else 0)
            rows += count
            prompts += count if example.question is not None else 0
            if example.kind == "generate":
                generated += count
            elif every:
                text = example.prompt if example.kind == "text" else example.text
                tokens = round(len(text) * tokens_per_character) + (example.kind == "answer")
                given_tokens += -(-min(tokens, settings.max_length) // every)
        vector = layers * width * np.dtype(settings.store_dtype).itemsize
        expected = (rows + given_tokens) * vector + prompts * width * 4
        return cls(expected, expected + (generated * -(-settings.max_new_tokens // every) * vector if every else 0))

    def state(self, settings: CollectSettings, context: Context, written: int) -> None:
        """`written` is what the folder holds already, which is either kept or replaced."""
        room = free_bytes(settings.output) + written
        amount = f"{'at most' if self.at_most > self.expected else 'about'} {decimal(self.at_most)}"
        sentence = f"The states will take {amount}, and the disk has room for {decimal(room)}"
        if self.expected > room:
            raise TooLarge(f"{sentence}. Keep fewer layers, raise every, or set store_dtype to float16")
        context.status(size=f"{sentence}.", size_bytes=self.at_most)


def _tokens_per_character(settings: CollectSettings, context: Context) -> float:
    given = (example.text for example in read_examples(settings) if example.text.strip())
    if not (texts := [text[:_SAMPLED_CHARACTERS] for text in islice(given, _SAMPLED_TEXTS)]):
        return 0
    reply = context.predict({"inputs": texts, "parameters": {"mode": "embed", "encoding": "base64"}})
    return sum(reply["n_tokens"]) / sum(map(len, texts))
