"""Holds an answer to a JSON schema, with llguidance."""

import json
from collections.abc import Mapping
from typing import Any

from ..core.errors import InvalidInput, TooLarge, one_line

MAX_SCHEMA_CHARACTERS = 2**18
MAX_PROPERTIES = 5000  # the time to compile them grows with their square
MAX_REFERENCE_DEPTH = 1024  # llguidance follows references by recursion, and at three times this the process dies
_FIELD = "parameters.response_format"
# One line, as json.dumps writes it. Given free white space, a small model can spend its whole answer on that.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def read_vocabulary(tokenizer: Any, size: int, end_tokens: list[int]) -> Any:
    """llguidance's own index of a tokenizer. It takes about a second to build."""
    from llguidance.hf import from_tokenizer

    try:
        return from_tokenizer(tokenizer, max(size, len(tokenizer)), end_tokens)
    except ValueError as error:
        raise InvalidInput(f"not supported with this model's tokenizer: {one_line(error)}", _FIELD) from None


class Grammar:
    """A schema that is known to compile. With `reasoning_end`, free text up to that marker comes before the JSON."""

    def __init__(self, vocabulary: Any, schema: Mapping[str, Any], reasoning_end: str | None = None) -> None:
        from llguidance import LLMatcher, LLParserLimits

        # A caller's own x-guidance could switch checks off, and the answer would no longer be valid.
        self.schema = json.dumps({**schema, "x-guidance": _LAYOUT}, ensure_ascii=False)
        if len(self.schema) > MAX_SCHEMA_CHARACTERS:
            raise TooLarge(f"the schema is longer than the limit of {MAX_SCHEMA_CHARACTERS} characters", _FIELD)
        _check_shape(schema)
        self.reasoning_end = reasoning_end
        self.lark = f"{_start_rule(vocabulary, reasoning_end)}\nanswer: %json {self.schema}"
        self._fresh = LLMatcher(vocabulary, self.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        self.follow().allowed([])

    def follow(self) -> "Follower":
        return Follower(self._fresh.deep_copy())


class Follower:
    """One answer's way through a grammar."""

    def __init__(self, matcher: Any) -> None:
        self._matcher = matcher
        self._consumed = 0

    def allowed(self, answer: list[int]) -> bytes:
        """The tokens that may come next: a bit for each, the lowest first."""
        if new := answer[self._consumed :]:
            self._matcher.consume_tokens(new)
            self._consumed = len(answer)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            cause = self._matcher.get_error().strip().splitlines()[0]
            raise InvalidInput(f"the schema cannot be followed: {cause:.300}", _FIELD)
        return mask


def _check_shape(schema: Mapping[str, Any]) -> None:
    """A chain of references meets each target once, so it is no deeper than the sum of their depths."""
    properties, depths = 0, dict[tuple[int, str], int]()
    waiting: list[tuple[Any, int, int]] = [(schema, 0, 0)]
    while waiting:
        node, depth, scope = waiting.pop()
        if isinstance(node, Mapping):
            if any(isinstance(node.get(name), str) for name in ("$id", "id")):  # references below it have a new base
                scope = id(node)
            if isinstance(target := node.get("$ref"), str):
                depths[scope, target] = max(depth, depths.get((scope, target), 0))
            if isinstance(named := node.get("properties"), Mapping):
                properties += len(named)
            waiting += [(child, depth + 1, scope) for child in node.values()]
        elif isinstance(node, list | tuple):
            waiting += [(child, depth, scope) for child in node]
    if properties > MAX_PROPERTIES:
        raise TooLarge(f"the schema has {properties} properties, over the limit of {MAX_PROPERTIES}", _FIELD)
    if (total := sum(depths.values())) > MAX_REFERENCE_DEPTH:
        cause = f"the schema's {len(depths)} references could nest {total} levels deep"
        raise TooLarge(f"{cause}, over the limit of {MAX_REFERENCE_DEPTH}", _FIELD)


def _start_rule(vocabulary: Any, reasoning_end: str | None) -> str:
    if reasoning_end is None:
        return "start: answer"
    tokens = vocabulary.tokenize_str(reasoning_end, parse_special=True)
    if len(tokens) == 1 and vocabulary.is_special_token(tokens[0]):  # no text pattern matches such a token
        return f"start: /(?s:.*)/ <[{tokens[0]}]> /\\n{{0,2}}/ answer"
    return f"start: reasoning /\\n{{0,2}}/ answer\nreasoning[lazy]: /(?s:.*)/ {json.dumps(reasoning_end)}"
