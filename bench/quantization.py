"""What int8 weights do to states and to a verifier's AUROC: python -m bench.quantization STORE VERIFIER

STORE holds answers collected with no chat, and VERIFIER was trained on it with the default splits. Answers of the test
split are read again, in float32 and with int8 weights, and that one verifier scores both.
"""

import argparse
from contextlib import closing
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lasttoken.core.settings import Settings
from lasttoken.evaluation.metrics import Bootstrap, auroc_of
from lasttoken.pipelines.train_verifier.settings import TrainVerifierSettings
from lasttoken.service import Service
from lasttoken.store.states import StateStore
from lasttoken.verifier.fit.dataset import LabelledStates
from lasttoken.verifier.verifier import Verifier

_SPLIT_SETTINGS = ("val_split", "test_split", "seed", "calibration_split")


def read(model: str, quantize: str | None, texts: list[str], layers: list[int]) -> dict[int, NDArray[np.float32]]:
    with closing(Service(Settings(model=model, dtype="float32", quantize=quantize))) as service:
        print(f"quantize {quantize}: {service.info()['runner_reason']}", flush=True)
        reply = service.predict({"inputs": texts, "parameters": {"mode": "embed", "chat": False, "layers": layers}})
    return {layer: np.array(reply["hidden_by_layer"][str(layer)], np.float32) for layer in layers}


def with_interval(values: NDArray[np.float64], style: str = ".4f") -> str:
    low, high = np.nanpercentile(values, [2.5, 97.5])
    return f"{values[0]:{style}} ({low:{style}}, {high:{style}})"


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.quantization", description=__doc__)
    parser.add_argument("store", type=Path)
    parser.add_argument("verifier", type=Path)
    parser.add_argument("--rows", type=int, default=500, help="drawn from the test split")
    options = parser.parse_args()

    verifier, defaults = Verifier.load(options.verifier), TrainVerifierSettings.model_fields
    data = LabelledStates([StateStore(options.store)], *(defaults[name].default for name in _SPLIT_SETTINGS))
    recipe, test = data.recipe, data.test
    if not recipe or recipe.chat is not False:
        parser.error("the store must have been collected with chat off")
    chosen = np.random.default_rng(0).permutation(len(test.rows))[: options.rows]
    template, end = recipe.prompt_template or "{question}", recipe.stop[0] if recipe.stop else ""
    texts = [template.replace("{question}", test.samples[at].question) + test.samples[at].text + end for at in chosen]
    layers = sorted({verifier.layer, data.origin.layer})
    exact, rounded = (read(verifier.model, quantize, texts, layers) for quantize in (None, "int8"))

    print(f"{len(texts)} answers, {test.labels[chosen].sum():.0f} of them right\n")
    print(
        "| Layer | Largest difference | Largest component | Distance over length, median | Worst |\n"
        + "| --- " * 5
        + "|"
    )
    for layer in layers:
        moved = rounded[layer] - exact[layer]
        relative = np.linalg.norm(moved, axis=1) / np.linalg.norm(exact[layer], axis=1)
        sizes = f"{abs(moved).max():.3g} | {abs(exact[layer]).max():.3g}"
        print(f"| {layer} | {sizes} | {np.median(relative):.1%} | {relative.max():.1%} |")

    scores = [verifier.score(states[verifier.layer]) for states in (exact, rounded)]
    bootstrap = Bootstrap(np.unique(test.clusters[chosen], return_inverse=True)[1], seed=0)
    before, after = (bootstrap.measure(auroc_of(each, test.labels[chosen])) for each in scores)
    print(f"\nAUROC: float32 {with_interval(before)}, int8 {with_interval(after)}")
    print(f"Change: {with_interval(after - before, '+.4f')}")
    moved = abs(scores[1] - scores[0])
    print(f"A score moves by {moved.mean():.4f} on average, and by {moved.max():.4f} at most")


if __name__ == "__main__":
    main()
