"""Which rows ask one question, and which must stay in one split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from rapidfuzz.distance import OSA
from rapidfuzz.utils import default_process
from scipy.cluster.hierarchy import DisjointSet

from ...store.sample import Sample

_TYPOS, _SHORTEST, _COMPARED = 2, 16, 200


def likenesses(samples: Sequence[Sample]) -> list[str]:
    known: dict[str, str] = {}
    for sample in samples:
        if (key := sample.question_key) not in known:
            known[key] = sample.likeness
    return [known[sample.question_key] for sample in samples]


def copy_keys(samples: Sequence[Sample], alike: Sequence[str]) -> list[str]:
    """Each row's question. Beyond their likeness, two with the same references and numbers may differ by a typo or
    two, or by words before and after.
    """
    blocks: dict[tuple[object, ...], set[tuple[str, str]]] = defaultdict(set)
    for likeness, sample in dict(zip(alike, samples, strict=True)).items():
        question = sample.asked
        if sample.references and len(text := " ".join(default_process(question.text).split())) >= _SHORTEST:
            marks = re.findall(r"\d+|[-+*/=<>^%]", question.text)
            rest = sample.prompt_digest or replace(question, text="").likeness
            blocks[frozenset(map(str.casefold, sample.references)), rest, *marks].add((f" {text} ", likeness))
    first_of: dict[str, str] = {}
    for block in blocks.values():
        shorter: list[tuple[str, str]] = []
        for text, likeness in sorted(block, key=lambda each: (len(each[0]), each)):
            # Typos are counted from a first copy, or a chain of them could join questions that have little in common.
            near = (
                first_of[key]
                for own, key in shorter[-_COMPARED:]
                if own in text or (first_of[key] == key and _typos(own, text) <= _TYPOS)
            )
            first_of[likeness] = next(near, likeness)
            shorter.append((text, likeness))
    return [first_of.get(each, each) for each in alike]


def merged_groups(samples: Sequence[Sample], keys: Sequence[str] | None = None) -> list[str]:
    """Each sample's group, where groups that share a question go by the first of their names."""
    groups = DisjointSet(sample.group for sample in samples)
    first_seen: dict[str, str] = {}
    for sample, key in zip(samples, keys or copy_keys(samples, likenesses(samples)), strict=True):
        groups.merge(sample.group, first_seen.setdefault(key, sample.group))
    names = {groups[first]: first for first in map(min, groups.subsets())}
    return [names[groups[sample.group]] for sample in samples]


def _typos(first: str, second: str) -> int:
    return OSA.distance(first, second, score_cutoff=_TYPOS)
