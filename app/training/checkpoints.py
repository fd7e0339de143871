"""Checkpoint folders. Each is complete or absent, and any of them can resume its run."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor

from ..core.files import MANIFEST, atomic_write, read_manifest, write_manifest
from . import guardrails
from .loss_weights import Losses

FORMAT, VERSION = "lasttoken-checkpoint", 1
BEST, FINAL = "checkpoint_best", "checkpoint_final"

Weights = dict[str, Tensor]


@dataclass
class Progress:
    """How far a run has come, apart from its tensors."""

    loss_weights: Losses = field(default_factory=dict)
    history: list[Losses] = field(default_factory=list)
    evaluations: list[dict[str, Any]] = field(default_factory=list)
    alerts: list[str] = field(default_factory=list)
    epoch_scores: guardrails.Tally = field(default_factory=guardrails.tally)


def write(folder: Path, run: dict[str, Any], progress: Progress, weights: Weights, optimizer: dict[str, Any]) -> None:
    """`run` is whatever must be the same for a resume to be exact."""
    fresh, stale = folder.with_name(f".{folder.name}.tmp"), folder.with_name(f".{folder.name}.old")
    for leftover in (fresh, stale):
        shutil.rmtree(leftover, ignore_errors=True)
    documents = {
        "pd_state.json": {"weights": progress.loss_weights},
        "eval_loss.json": progress.evaluations[-1] if progress.evaluations else None,
        "progress.json": {
            "history": progress.history,
            "evaluations": progress.evaluations,
            "alerts": progress.alerts,
            "epoch_scores": progress.epoch_scores.tolist(),
        },
    }
    try:
        for name, document in documents.items():
            with atomic_write(fresh / name) as file:
                file.write(json.dumps(document).encode())
        with atomic_write(fresh / "model.safetensors") as file:
            file.write(save(weights))
        with atomic_write(fresh / "optimizer.pt") as file:
            torch.save(optimizer, file)
        write_manifest(fresh / MANIFEST, FORMAT, VERSION, {"step": len(progress.history), "run": run})
        if folder.exists():
            folder.rename(stale)
        fresh.rename(folder)
    finally:
        shutil.rmtree(fresh, ignore_errors=True)
    shutil.rmtree(stale, ignore_errors=True)


def newest(output_dir: Path) -> Path | None:
    return max(output_dir.glob("checkpoint_*"), key=lambda folder: manifest(folder)["step"], default=None)


def changed(output_dir: Path, run: dict[str, Any]) -> list[str]:
    """What differs between this run and the one whose checkpoints are there."""
    saved = manifest(folder)["run"] if (folder := newest(output_dir)) else run
    return [name for name, value in run.items() if saved.get(name) != value]


def discard(output_dir: Path, pattern: str = "checkpoint_*") -> None:
    doomed = output_dir / ".checkpoint.discarded"
    for folder in sorted(output_dir.glob(pattern)):
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(folder.rename(doomed))


def manifest(folder: Path) -> dict[str, Any]:
    return read_manifest(folder / MANIFEST, FORMAT, VERSION)


def read_progress(folder: Path) -> Progress:
    saved = json.loads((folder / "progress.json").read_bytes())
    progress = Progress(json.loads((folder / "pd_state.json").read_bytes())["weights"])
    progress.history, progress.evaluations, progress.alerts = saved["history"], saved["evaluations"], saved["alerts"]
    progress.epoch_scores += saved["epoch_scores"]
    return progress


def read_weights(folder: Path) -> Weights:
    return load_file(folder / "model.safetensors")


def read_optimizer(folder: Path) -> dict[str, Any]:
    return torch.load(folder / "optimizer.pt", map_location="cpu", weights_only=True)
