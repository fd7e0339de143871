"""Text to token ids and back, with the model's own tokenizer and chat template."""

from functools import partial
from typing import Any

from ..errors import InvalidInput, LoadFailed, one_line

_BORDER_TOKENS = 256
_MARK = "lasttoken"  # stands in for a message, to see what a template puts around one


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise LoadFailed(f"Cannot load the tokenizer of {name}: {one_line(error)}") from error


class TextCodec:
    def __init__(self, tokenizer: Any, end_tokens: list[int], vocabulary: int) -> None:
        self.tokenizer = tokenizer
        self.vocabulary = vocabulary
        self.has_template = tokenizer.chat_template is not None
        own_end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        self.end_tokens = frozenset(own_end + end_tokens)
        self.text_end = next(iter(own_end + end_tokens), None)
        added = tokenizer.added_tokens_decoder
        self.special_tokens = {n for n, token in added.items() if token.special} | self.end_tokens
        # This runs for every generated token, and transformers' wrapper costs several times the work.
        self.decode_known = (
            partial(tokenizer.backend_tokenizer.decode, skip_special_tokens=False)
            if tokenizer.is_fast
            else partial(tokenizer.decode, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        )
        self._longest_token = max(map(len, tokenizer.get_vocab()))
        self.encode(_MARK)  # the first call resets saved padding and truncation, which is not safe among threads
        self.turn_end: int | None
        self._turn_markers: tuple[str, ...]
        self.turn_end, self._turn_markers = self._read_template() if self.has_template else (self.text_end, ())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def encode_enough(self, text: str, add_special_tokens: bool, tokens: int, from_end: bool = False) -> list[int]:
        """As `encode`, but of a huge text only one end is read: enough for twice `tokens`, so that those are right."""
        characters = (2 * tokens + _BORDER_TOKENS) * self._longest_token
        if len(text) > characters:
            ids = self.encode(text[-characters:] if from_end else text[:characters], add_special_tokens)
            if len(ids) > 2 * tokens:
                return ids
        return self.encode(text, add_special_tokens)

    def decode(self, ids: list[int]) -> str:
        self.check(ids, "tokens")
        return self.decode_known(ids)

    def check(self, ids: list[int], field: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InvalidInput(f"{field}: token id {token} is outside the vocabulary of {self.vocabulary}")

    def render(self, messages: list[dict[str, str]], generation_prompt: bool, **options: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=generation_prompt, **options
        )

    def is_templated(self, text: str) -> bool:
        return text.startswith(self._turn_markers)

    def _read_template(self) -> tuple[int | None, tuple[str, ...]]:
        """The token that ends the model's turn, and the ways in which a templated text opens."""
        turns = [{"role": "user", "content": _MARK}, {"role": "assistant", "content": _MARK}]
        try:
            conversation = self.render(turns, generation_prompt=False)
            opening, *_, closing = conversation.split(_MARK)
        except Exception:
            return self.text_end, ()  # a template that needs more than this still serves the messages it accepts
        turn_end = next((token for token in self.encode(closing, False) if token in self.end_tokens), self.text_end)
        # A begin token opens raw text too, unless the template uses it to open every turn.
        begin = self.tokenizer.bos_token or ""
        if conversation.count(begin) == 1:
            opening = opening.removeprefix(begin)
        first = [token for token in self.encode(opening, False)[:1] if token in self.tokenizer.added_tokens_decoder]
        marker = self.decode_known(first) or opening.strip()
        return turn_end, (marker, begin + marker) if marker else ()
