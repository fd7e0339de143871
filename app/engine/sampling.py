"""How an answer's tokens are chosen, and where it ends."""

from dataclasses import dataclass

from ..model.grammar import Grammar
from ..sampling import Options


@dataclass(frozen=True)
class Sampling(Options):
    max_new_tokens: int = 0
    end_tokens: frozenset[int] = frozenset()
    grammar: Grammar | None = None
