"""How often a calibration promises more than is true, where the truth is known: python -m bench.calibration

Each calibration makes a file of questions and takes it through training's own merging, splitting and bound. The truth
is the accuracy at its thresholds on 400,000 new questions.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import expit
from scipy.stats import binomtest

from lasttoken.answer.arrays import Array
from lasttoken.answer.calibration import calibrate
from lasttoken.answer.guarantee import Guarantee
from lasttoken.answer.replay import Outcomes
from lasttoken.store.sample import Sample
from lasttoken.verifier.fit.copies import copy_keys, likenesses, merged_groups
from lasttoken.verifier.fit.questions import Asked, one_copy_each
from lasttoken.verifier.fit.splits import split_by_group

LEVEL, POPULATION = 0.8, 400_000
RETYPED: Sequence[Callable[[str], str]] = (
    str,
    str.upper,
    lambda text: text.removesuffix("?"),
    lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
    lambda text: text.replace("written", "writen"),
    lambda text: f"Can you tell me: {text}",
)


@dataclass(frozen=True)
class World:
    """The confidence knows nothing of what a group, a place in it or its size does to the chance of being right."""

    sizes: Sequence[int] = (1,)  # of a group, each as likely
    group_effect: float = 0  # in logits, as are the next two
    order_effect: float = 0  # from a group's first question to its last
    size_effect: float = 0  # from the smallest groups to the largest
    copies: int = 1

    def draw(self, random: np.random.Generator, questions: int) -> tuple[Array, Array, Array]:
        """Each question's group, confidence, and chance of being right."""
        sizes = random.choice(self.sizes, round(questions / np.mean(self.sizes)))
        group = np.repeat(np.arange(len(sizes)), sizes)
        place = (np.arange(len(group)) - (sizes.cumsum() - sizes)[group] + 0.5) / sizes[group] - 0.5
        known = random.normal(0.3, 2, len(group))
        unknown = self.group_effect * random.normal(size=len(sizes)) + self.size_effect * sizes / max(self.sizes)
        return group, expit(known), expit(known + unknown[group] + self.order_effect * place)

    @cached_property
    def _population(self) -> tuple[Array, Array]:
        _, confidence, chance = self.draw(np.random.default_rng(2**32), POPULATION)
        order = np.argsort(-confidence)
        return -confidence[order], chance[order].cumsum() / np.arange(1, len(order) + 1)

    def truth(self, threshold: float) -> tuple[float, float]:
        """The accuracy and the coverage."""
        ascending, accuracy = self._population
        answered = max(1, np.searchsorted(ascending, -threshold, "right"))
        return accuracy[answered - 1], answered / len(accuracy)

    def calibrations(self, seed: int, questions: int) -> tuple[Guarantee, Guarantee]:
        """Ours, and one on a single question of each group."""
        random = np.random.default_rng(seed)
        group, confidence, chance = self.draw(random, questions // self.copies)
        right = (random.random(len(chance)) < chance).astype(np.float32)
        rows = np.repeat(np.arange(len(group)), self.copies)
        samples = [
            _sample(retype(f"What is written on card {at}?"), f"{group[at]} {copy}")
            for at in range(len(group))
            for copy, retype in enumerate(RETYPED[: self.copies])
        ]
        keys = copy_keys(samples, likenesses(samples))
        groups = merged_groups(samples, keys)
        every = (Asked(keys[row], groups[row], [at], [samples[row]], None) for row, at in enumerate(rows))
        asked = one_copy_each(every, seed)
        own, names = np.array([each.rows[0] for each in asked]), np.array([each.group for each in asked], object)
        _, validation, _, calibration = split_by_group(list(names), right[own], 0.15, 0.15, seed, 0.2)

        def outcomes(part: Array) -> Outcomes:
            return Outcomes(right[own[part]], confidence[own[part]], *np.ones((2, len(part))), names[part])

        def singles(part: Array) -> Outcomes:
            return outcomes(part[np.unique(names[part], return_index=True)[1]])

        ours, plain = (calibrate(take(validation), take(calibration), 0.2) for take in (outcomes, singles))
        return ours, plain

    def is_broken(self, guarantee: Guarantee, levels: Sequence[float] | None = None) -> bool:
        """At one of these levels, or at any that it lists."""
        offered = [each["accuracy"] for each in guarantee.offers()] if levels is None else levels
        return any(self.truth(guarantee.threshold(level))[0] < level for level in offered if level <= guarantee.best)

    def coverage(self, guarantee: Guarantee) -> float:
        return self.truth(guarantee.threshold(LEVEL))[1] if guarantee.best >= LEVEL else 0


WORLDS = {
    "Independent questions": World(),
    "Each typed six ways": World(copies=6),
    "Groups of 10, from hard to easy": World((10,), group_effect=0.5, order_effect=2),
    "Groups of 1 to 40, the large ones harder": World((1, 1, 1, 2, 3, 5, 10, 40), group_effect=0.7, size_effect=-1),
    "Groups of 10 that fare alike": World((10,), group_effect=3),
}


def _sample(question: str, group: str) -> Sample:
    return Sample(id="", group=group, text="", label=0, hit_cap=0, n_tokens=1, question=question, references=["x"])


def _counted(flags: Sequence[bool]) -> str:
    low, high = binomtest(sum(flags), len(flags)).proportion_ci()
    return f"{np.mean(flags):.3f} ({low:.3f}, {high:.3f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calibrations", type=int, default=200)
    parser.add_argument("--rows", type=int, default=2000, help="in each file")
    options = parser.parse_args()
    print(f"| File | False at {LEVEL} | False at any level | Answered at {LEVEL} | with one question a group |")
    print("| --- " * 5 + "|")
    for name, world in WORLDS.items():
        ours, singles = zip(
            *(world.calibrations(seed, options.rows) for seed in range(options.calibrations)), strict=True
        )
        broken = (_counted([world.is_broken(each, levels) for each in ours]) for levels in ([LEVEL], None))
        answered = (f"{np.mean(list(map(world.coverage, some))):.2f}" for some in (ours, singles))
        print("|", " | ".join([name, *broken, *answered]), "|", flush=True)


if __name__ == "__main__":
    main()
