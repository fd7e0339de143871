"""State stores with a planted signal, so that verifier tests need no model."""

import json
import zlib
from pathlib import Path

import numpy as np

from lasttoken.client.stored import states_of
from lasttoken.store.states import Sample
from lasttoken.store.writer import StoreWriter

ORIGIN = {
    "model": "made-up",
    "fingerprint": "f1",
    "dtype": "float32",
    "position": "final",
    "final_norm": True,
    "layer": 4,
}


def write_store(path, samples, states, prompt=None, settings=None, **origin):
    """`states` is by layer, and has the last."""
    reply = {**ORIGIN, **origin, "hidden_by_layer": states}
    reply["hidden"] = states[reply["layer"]]
    with StoreWriter(path, settings or {"prompt_template": "<b>{question}</b>"}) as writer:
        writer.append(samples, states_of(reply if prompt is None else {**reply, "prompt_hidden": prompt}))
        writer.commit(complete=True)
    return path


def sample(group, text, label, **values):
    return Sample(
        **{
            "id": f"{group}/{text}",
            "group": str(group),
            "text": text,
            "label": label,
            "hit_cap": 0,
            "n_tokens": 5,
            **values,
        }
    )


def planted(groups=200, n=4, width=12, seed=0):
    """Layer 2 shows the label clearly, the last layer faintly and layer 1 not at all. One sample in 25 is cut off."""
    random = np.random.default_rng(seed)
    rows = groups * n
    labels = (random.random(rows) < 0.35).astype(int)
    samples = [
        sample(
            row // n,
            f"answer {random.integers(1000)}",
            int(label),
            question=f"question {row // n}",
            hit_cap=int(row % 25 == 24),
            n_tokens=int(random.integers(3, 30)),
            mean_logprob=-random.random(),
        )
        for row, label in enumerate(labels)
    ]
    states = {layer: random.normal(size=(rows, width)) for layer in (1, 2, 4)}
    states[2][:, 0] += 2.5 * labels
    states[4][:, 0] += 0.6 * labels
    return samples, {layer: 30 * each + 100 for layer, each in states.items()}, random.normal(size=(groups, width))


def as_version_1(path):
    """Rewrites a store as the first release would have left it."""
    for folder in filter(Path.exists, (path, path / "greedy")):
        own = ("id", "group", "text", "label", "hit_cap", "n_tokens", "mean_logprob", "question", "vote")
        rows = map(json.loads, (folder / "rows.jsonl").read_bytes().splitlines())
        content = "".join(json.dumps({name: row[name] for name in own}) + "\n" for row in rows).encode()
        (folder / "rows.jsonl").write_bytes(content)
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["files"]["rows.jsonl"] = {"bytes": len(content), "crc32": zlib.crc32(content)}
        kept = ("format", "complete", "rows", "width", "layers", "origin", "settings", "cursor", "files")
        (folder / "manifest.json").write_text(json.dumps({name: manifest[name] for name in kept} | {"version": 1}))
