"""Text to token ids and back, with the model's own tokenizer and chat template."""

import inspect
import re
from collections.abc import Collection
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import Any

from ..core.errors import ContextExceeded, InvalidInput, LoadFailed, one_line
from .detokenizer import Detokenizer
from .grammar import read_vocabulary
from .responses import ResponseLayout

_BORDER_TOKENS = 256  # where a text is cut, the tokens near the cut may not be those of the whole
_FIRST_CHARACTERS = 2**16
_MOST_CHARACTERS = 2**21
_CHARACTERS_PER_TOKEN = 16  # far above any real text's mean
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies spell a printable byte as itself, and the others in order from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(code): byte for code, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256)
}
_MARK = "lasttoken"  # stands in for a message, to see what a template puts around one


def load_tokenizer(name: str, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=trust_remote_code)
    except Exception as error:
        raise LoadFailed(f"Cannot load the tokenizer of {name}: {one_line(error)}") from error


class TextCodec:
    def __init__(self, tokenizer: Any, end_tokens: list[int], vocabulary: int, model_type: str | None = None) -> None:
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
        # The first call also resets saved padding and truncation, which is not safe among threads.
        bare, whole = self._ids(_MARK, False), self._ids(_MARK, True)
        start = next((at for at in range(len(whole)) if whole[at : at + len(bare)] == bare), 0)
        self._opening, self.closing = whole[:start], whole[start + len(bare) :]  # what it puts around a raw text
        self._anchor = bare[-1:]
        self.needs_begin_token = tokenizer.bos_token_id in self._opening
        self.responses = ResponseLayout(tokenizer, model_type)
        # These would steer transformers, not the template. One of them replaces the template with the caller's.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self.reserved_names = {*arguments, "self", "messages", "conversations"} - {"documents"}
        self.turn_end: int | None
        self._turn_markers: tuple[str, ...]
        self.turn_end, self._turn_markers = self._read_template() if self.has_template else (self.text_end, ())

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """As `tokenizer(text)`, but a text that has the begin token already gets no second."""
        ids, size = self._ids(text, add_special_tokens), len(self._opening)
        written = len(ids) >= 2 * size + len(self.closing) and ids[size : 2 * size] == self._opening
        return ids[size:] if add_special_tokens and size and written else ids

    def encode_enough(
        self, text: str, add_special_tokens: bool, tokens: int, field: str, from_end: bool = False
    ) -> list[int]:
        """As `encode`, but of a huge text only one end is read: enough for twice `tokens`, so that those are right."""
        most, size = _most_characters(tokens), max(_FIRST_CHARACTERS, 2 * tokens)
        while size < len(text):
            ids = self.encode(text[-size:] if from_end else text[:size], add_special_tokens)
            if len(ids) > (tokens if size == most else 2 * tokens) + _BORDER_TOKENS:
                return ids
            if size == most:
                self.check_length(len(text), tokens, field)
            size = min(2 * size, most)
        return self.encode(text, add_special_tokens)

    def check_length(self, characters: int, tokens: int, field: str) -> None:
        if characters > (most := _most_characters(tokens)):
            cause = f"a text of {characters} characters is over the limit of {most} for the context of {tokens} tokens"
            raise ContextExceeded(cause, field)

    def split(self, text: str, ids: list[int], add_special_tokens: bool) -> list[str]:
        """The part of `text` that each of its `ids` stands for. A split character goes to the last of its tokens."""
        encoded = self.tokenizer(
            text, add_special_tokens=add_special_tokens, return_offsets_mapping=True, verbose=False
        )
        cuts = [0]
        for (_, end), (start, following) in pairwise(encoded["offset_mapping"][-len(ids) :]):
            cuts.append(max(cuts[-1], min(end, start) if following else end))  # an added token's offsets are 0, 0
        return [text[start:end] for start, end in pairwise([*cuts, len(text)])]

    def encode_with_ends(self, text: str) -> tuple[list[int], list[int]]:
        """With no special token added, and the character at which each token ends."""
        if not self.tokenizer.is_fast:
            ids, spelt = self._ids(text, False), Detokenizer(self.decode_known, ())
            return ids, [*accumulate(len(spelt.spell(token, at == len(ids))) for at, token in enumerate(ids, 1))]
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        return encoded["input_ids"], [end for _, end in encoded["offset_mapping"]]

    def decode(self, ids: list[int]) -> str:
        self.check(ids, "tokens")
        return self.decode_known(ids)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to a text: with its leading space, and even if that is only part of a character."""
        # Behind another token, since SentencePiece drops the space that opens a text.
        text = self.decode_known([*self._anchor, token])[len(self.decode_known(self._anchor)) :]
        if "\ufffd" in text:
            piece = self.tokenizer.convert_ids_to_tokens(token)
            if byte := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(byte[1])
            if _BYTE_OF.keys() >= set(piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def check(self, ids: Collection[int], field: str) -> None:
        for token in (min(ids, default=0), max(ids, default=0)):
            if not 0 <= token < self.vocabulary:
                raise InvalidInput(f"token id {token} is outside the vocabulary of {self.vocabulary}", field)

    @cached_property
    def grammar_vocabulary(self) -> Any:
        return read_vocabulary(self.tokenizer, self.vocabulary, sorted(self.end_tokens))

    def render(self, messages: list[dict[str, Any]], generation_prompt: bool, /, **variables: Any) -> str:
        return self.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=generation_prompt, **variables
        )

    def template_reads(self, name: str) -> bool:
        return name in self._template_words

    @cached_property
    def _template_words(self) -> set[str]:
        template = self.tokenizer.chat_template or ""
        return set(re.findall(r"\w+", " ".join(template.values()) if isinstance(template, dict) else template))

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        return self.tokenizer(text, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    def is_templated(self, text: str) -> bool:
        return text.startswith(self._turn_markers)

    def _read_template(self) -> tuple[int | None, tuple[str, ...]]:
        """The token that ends the model's turn, and the ways in which a templated text opens."""
        turns = [{"role": "user", "content": _MARK}, {"role": "assistant", "content": _MARK}]
        try:
            conversation = self.render(turns, False)
            opening, *_, closing = conversation.split(_MARK)
        except Exception:
            return self.text_end, ()  # a template that needs more than this still serves the messages it accepts
        turn_end = next((token for token in self.encode(closing, False) if token in self.end_tokens), self.text_end)
        # A begin token opens raw text too, unless the template uses it to open every turn.
        begin = self.tokenizer.bos_token or ""
        if conversation.count(begin) == 1:
            self.needs_begin_token |= bool(begin) and opening.startswith(begin)
            opening = opening.removeprefix(begin)
        first = [token for token in self.encode(opening, False)[:1] if token in self.tokenizer.added_tokens_decoder]
        marker = self.decode_known(first) or opening.strip()
        return turn_end, (marker, begin + marker) if marker else ()


def _most_characters(tokens: int) -> int:
    return max(_MOST_CHARACTERS, _CHARACTERS_PER_TOKEN * tokens)
