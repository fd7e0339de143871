"""The workloads. Each asks for the final token's state of every row, and all but `callers` are one request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from .questions import Question

NAMES = ("answers", "best-of-8", "few-shot", "embed", "single", "reasoning")
ALL_NAMES = (*NAMES, "callers")  # the last needs a server that streams, so it runs only when named
_SHOTS = 5
_WARM_UP_FROM = 240  # past every timed row
_WARM_UP_INPUTS = 2
_WARM_UP_TOKENS = 8

Encoder = Callable[[str, bool], list[int]]  # a text, and whether it is a chat turn


@dataclass(frozen=True)
class Workload:
    name: str
    texts: list[str]
    chat: bool = False
    max_new_tokens: int = 0  # 0 is embed
    n: int = 1
    temperature: float = 0
    ignore_eos: bool = False  # every answer has exactly `max_new_tokens`
    staggered: bool = False  # each input is a streamed request from a caller of its own
    prompts: list[list[int]] = field(default_factory=list)  # the texts as token ids
    warm_up: "Workload | None" = None  # the same kind of request on other rows

    @property
    def embeds(self) -> bool:
        return self.max_new_tokens == 0

    @property
    def row_prompts(self) -> list[list[int]]:
        return [prompt for prompt in self.prompts for _ in range(self.n)]

    @property
    def shared_prefix(self) -> list[int]:
        """The ids that open every prompt, short of any prompt's last; none for a single input."""
        if len(self.prompts) < 2:
            return []
        columns = zip(*(prompt[:-1] for prompt in self.prompts), strict=False)
        return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]

    def encoded(self, encode: Encoder) -> "Workload":
        return replace(self, prompts=[encode(text, self.chat) for text in self.texts])

    def first(self, inputs: int) -> "Workload":
        return replace(self, texts=self.texts[:inputs], prompts=self.prompts[:inputs])

    def reduced(self, share: float) -> "Workload":
        """A share of the inputs, or of the length where that is fixed. The callers are never fewer."""
        if self.ignore_eos:
            return replace(self, max_new_tokens=max(1, int(self.max_new_tokens * share)))
        return self if self.staggered else self.first(max(1, int(len(self.texts) * share)))

    def capped(self, tokens: int | None) -> "Workload":
        return replace(self, max_new_tokens=min(self.max_new_tokens, tokens)) if tokens else self

    def counted_tokens(self, answers: Sequence[Sequence[int]]) -> int:
        """Tokens generated, end tokens included; for embed, tokens read."""
        return sum(map(len, self.prompts if self.embeds else answers))


def _define(rows: Sequence[Question], shots: Sequence[Question]) -> list[Workload]:
    questions = [row.question for row in rows]
    examples = "".join(f"Question: {shot.question}\nAnswer: {shot.answer}\n\n" for shot in shots)
    return [
        Workload("answers", questions[:64], chat=True, max_new_tokens=256),
        Workload("best-of-8", questions[64:72], chat=True, max_new_tokens=128, n=8, temperature=0.8),
        Workload("few-shot", [f"{examples}Question: {q}\nAnswer:" for q in questions[72:104]], max_new_tokens=32),
        Workload("embed", [f"{row.question}\n{row.answer}" for row in rows[104:232]]),
        Workload("single", questions[232:233], chat=True, max_new_tokens=128),
        Workload(
            "reasoning", questions[233:234], chat=True, max_new_tokens=2048, n=8, temperature=0.8, ignore_eos=True
        ),
        Workload("callers", questions[:32], chat=True, max_new_tokens=64, staggered=True),
    ]


def build_workloads(
    rows: Sequence[Question], encode: Encoder, share: float = 1, max_new_tokens: int | None = None
) -> dict[str, Workload]:
    timed = _define(rows, shots=rows[-_SHOTS:])
    others = _define(rows[_WARM_UP_FROM:], shots=rows[-_SHOTS - 1 : -_SHOTS])
    workloads = {}
    for workload, other in zip(timed, others, strict=True):
        warm_up = other.first(_WARM_UP_INPUTS).capped(_WARM_UP_TOKENS).encoded(encode)
        workloads[workload.name] = replace(
            workload.reduced(share).capped(max_new_tokens).encoded(encode), warm_up=warm_up
        )
    return workloads
