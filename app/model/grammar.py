"""Holds an answer to a JSON schema, with llguidance."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from ..core.errors import InvalidInput, Overloaded, TooLarge, one_line

MAX_SCHEMA_CHARACTERS = 2**18
MAX_PROPERTIES = 5000  # the time to compile them grows with their square
MAX_REFERENCE_DEPTH = 1024  # llguidance follows references by recursion, and at three times this the process dies
MAX_COMPILE_SECONDS, MAX_COMPILE_BYTES = 3, 96 * 2**20  # of CPU time, and of memory
_LONGEST_WAIT_SECONDS, _POLL_SECONDS, _REMEMBERED = 60, 0.05, 4096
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


class Cost(NamedTuple):
    """In bytes."""

    once: int
    each: int  # answer that follows it


class Opening(NamedTuple):
    """The schema holds only after this tag. An answer without the tag follows `otherwise`, or with none is free."""

    tag: str
    otherwise: Mapping[str, Any] | None = None


_trials = threading.Semaphore(2)
_costs: dict[bytes, Cost | None] = {}  # by a schema's digest; None for one that went past the limits


class Grammar:
    """A schema that is known to compile. With `reasoning_end`, free text up to that marker comes before the JSON.

    `check_caller` raises to give up.
    """

    def __init__(
        self,
        vocabulary: Any,
        schema: Mapping[str, Any],
        reasoning_end: str | None = None,
        json_after: Opening | None = None,
        check_caller: Callable[[], None] = lambda: None,
    ) -> None:
        from llguidance import LLMatcher, LLParserLimits

        rules = _json_rule("answer", schema)
        if json_after and json_after.otherwise is not None:
            rules += _json_rule("plain", json_after.otherwise)
            self.cost = _tried(f"start: answer | plain\n{rules}".encode(), check_caller)
            start = f"{_start_rule(vocabulary, reasoning_end, 'either')}\n{_either_rule(vocabulary, json_after.tag)}"
        else:
            self.cost = _tried(f"start: answer\n{rules}".encode(), check_caller)
            start = _optional_rule(vocabulary, json_after.tag) if json_after else _start_rule(vocabulary, reasoning_end)
        self.lark = f"{start}\n{rules}"
        self.failure: str | None = None
        """Set by the first answer that meets a limit, so that the others do not spend as much again."""
        self._fresh = LLMatcher(vocabulary, self.lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
        Follower(self, self._fresh).allowed([])

    def follow(self) -> "Follower":
        return Follower(self, self._fresh.deep_copy())


class Follower:
    """One answer's way through a grammar."""

    def __init__(self, grammar: Grammar, matcher: Any) -> None:
        self._grammar, self._matcher = grammar, matcher
        self._consumed = 0

    def allowed(self, answer: list[int]) -> bytes:
        """The tokens that may come next: a bit for each, the lowest first."""
        if not self._grammar.failure:
            if new := answer[self._consumed :]:
                self._matcher.consume_tokens(new)
                self._consumed = len(answer)
            mask = self._matcher.compute_bitmask()
            if not self._matcher.is_error():
                return mask
            self._grammar.failure = self._matcher.get_error().strip().splitlines()[0]
        self._matcher = None
        raise InvalidInput(f"the schema cannot be followed: {self._grammar.failure:.300}", _FIELD)


def _tried(grammar: bytes, check_caller: Callable[[], None]) -> Cost:
    """A compiler cannot be stopped in this process, so a schema is compiled here only after another has survived it."""
    digest, deadline = hashlib.sha256(grammar).digest(), time.monotonic() + _LONGEST_WAIT_SECONDS

    def check() -> None:
        check_caller()
        if time.monotonic() > deadline:
            raise Overloaded(f"The schema was not compiled in {_LONGEST_WAIT_SECONDS} seconds: the server is too busy")

    while (cost := _costs.get(digest, False)) is False:
        check()
        if _trials.acquire(timeout=_POLL_SECONDS):
            try:
                if len(_costs) >= _REMEMBERED:
                    _costs.clear()
                if digest not in _costs:
                    _costs[digest] = _trial(grammar, check)
            finally:
                _trials.release()
    if not isinstance(cost, Cost):
        limits = f"{MAX_COMPILE_SECONDS} seconds or {MAX_COMPILE_BYTES >> 20} MiB"
        raise TooLarge(f"compiling the schema takes over the limit of {limits}; simplify its patterns", _FIELD)
    return cost


def _trial(grammar: bytes, check: Callable[[], None]) -> Cost | None:
    program = Path(__file__).with_name("grammar_trial.py")
    command = [sys.executable, "-P", str(program), str(MAX_COMPILE_SECONDS), str(MAX_COMPILE_BYTES)]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path)), "RUST_BACKTRACE": "0"}
    with tempfile.TemporaryFile() as given:
        given.write(grammar)
        given.seek(0)
        with subprocess.Popen(
            command, env=environment, stdin=given, stdout=subprocess.PIPE, stderr=subprocess.PIPE
        ) as process:
            try:
                while process.poll() is None:
                    check()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_POLL_SECONDS)
            finally:
                process.kill()
            output, errors = process.communicate()
    if process.returncode > 0 and b"MemoryError" not in errors:
        raise RuntimeError(f"A schema's trial failed: {errors.decode(errors='replace')[-300:]}")
    return None if process.returncode else Cost(*map(int, output.split()))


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


def _json_rule(name: str, schema: Mapping[str, Any]) -> str:
    # A caller's own x-guidance could switch checks off, and the answer would no longer be valid.
    text = json.dumps({**schema, "x-guidance": _LAYOUT}, ensure_ascii=False)
    if len(text) > MAX_SCHEMA_CHARACTERS:
        raise TooLarge(f"the schema is longer than the limit of {MAX_SCHEMA_CHARACTERS} characters", _FIELD)
    _check_shape(schema)
    return f"{name}: %json {text}\n"


def _special_token(vocabulary: Any, text: str) -> int | None:
    """No text pattern matches such a token."""
    tokens = vocabulary.tokenize_str(text, parse_special=True)
    return tokens[0] if len(tokens) == 1 and vocabulary.is_special_token(tokens[0]) else None


def _start_rule(vocabulary: Any, reasoning_end: str | None, then: str = "answer") -> str:
    if reasoning_end is None:
        return f"start: {then}"
    if (token := _special_token(vocabulary, reasoning_end)) is not None:
        return f"start: /(?s:.*)/ <[{token}]> /\\n{{0,2}}/ {then}"
    return f"start: reasoning /\\n{{0,2}}/ {then}\nreasoning[lazy]: /(?s:.*)/ {json.dumps(reasoning_end)}"


def _either_rule(vocabulary: Any, tag: str) -> str:
    token = _special_token(vocabulary, tag)
    return f"either: plain | {json.dumps(tag) if token is None else f'<[{token}]>'} /\\n?/ answer"


def _optional_rule(vocabulary: Any, tag: str) -> str:
    special = [token for token in range(vocabulary.vocab_size) if vocabulary.is_special_token(token)]
    own = _special_token(vocabulary, tag)
    others = ",".join(str(token) for token in special if token != own)
    opened = "spelt" if own is None else f"(spelt | TEXT? <[{own}]>)"
    return (
        f"start: (TEXT? <[{others}]>)* (TEXT | {opened} /\\n?/ answer)?\n"
        f"TEXT: /(?s:.+)/\nspelt[lazy]: /(?s:.*)/ {json.dumps(tag)}"
    )
