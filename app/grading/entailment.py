"""Does one text follow from another? A model that was trained on natural language inference says."""

import threading
from collections.abc import Sequence
from functools import cache
from typing import Any

from ..core.errors import LoadFailed, one_line

Pair = tuple[str, str]

MAX_TOKENS = 512
_BATCH_TOKENS = 2048
_REMEMBERED = 50_000


class Entailment:
    """Loads the model, and torch, when it first has a pair to read."""

    def __init__(self, name: str, device: str = "auto") -> None:
        self.name, self._device = name, device
        self.pairs_read = 0
        self._known: dict[Pair, float] = {}
        self._parts: tuple[Any, Any, int] | None = None
        self._lock = threading.Lock()

    def chances(self, pairs: Sequence[Pair]) -> list[float]:
        """For each premise and hypothesis, the chance that the second follows from the first."""
        if not pairs:
            return []
        with self._lock:
            if len(self._known) > _REMEMBERED:
                self._known.clear()
            if new := [pair for pair in dict.fromkeys(pairs) if pair not in self._known]:
                self._read(new)
            return [self._known[pair] for pair in pairs]

    def _read(self, pairs: list[Pair]) -> None:
        import torch

        tokenizer, model, entails = self._parts = self._parts or self._load()
        texts = [[text.encode(errors="replace").decode() for text in side] for side in zip(*pairs, strict=True)]
        encoded = tokenizer(*texts, truncation=True, max_length=MAX_TOKENS, split_special_tokens=True)
        lengths = list(map(len, encoded["input_ids"]))
        waiting = sorted(range(len(pairs)), key=lengths.__getitem__, reverse=True)
        while waiting:
            longest = lengths[waiting[0]]
            rows = [row for row in waiting[: max(1, _BATCH_TOKENS // longest)] if lengths[row] >= 0.8 * longest]
            waiting = waiting[len(rows) :]
            batch = tokenizer.pad(
                {name: [each[row] for row in rows] for name, each in encoded.items()}, return_tensors="pt"
            )
            with torch.inference_mode():
                chances = model(**batch.to(model.device)).logits.float().softmax(-1)[:, entails]
            self._known.update(zip((pairs[row] for row in rows), chances.tolist(), strict=True))
            self.pairs_read += len(rows)

    def _load(self) -> tuple[Any, Any, int]:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        from ..model.hardware import fastest_cpu_dtype, free_bytes

        device = "cuda" if self._device == "auto" else self._device
        if device.startswith("cuda") and not (torch.cuda.is_available() and free_bytes(device) > 2**32):
            device = "cpu"  # the served model comes first
        try:
            tokenizer = AutoTokenizer.from_pretrained(self.name)
            dtype = fastest_cpu_dtype() if device == "cpu" else torch.float32
            model = AutoModelForSequenceClassification.from_pretrained(self.name, dtype=dtype).to(device).eval()
        except (OSError, ValueError) as error:
            raise LoadFailed(
                f"The entailment model {self.name} did not load: {one_line(error)}. "
                "Set LASTTOKEN_ENTAILMENT_MODEL to a folder that holds one, or use the grading contains"
            ) from None
        labels = {name.casefold(): at for at, name in model.config.id2label.items()}
        if "entailment" not in labels:
            raise LoadFailed(f"{self.name} is no entailment model: its labels are {', '.join(labels):.200}")
        return tokenizer, model, labels["entailment"]


@cache
def entailment(name: str, device: str = "auto") -> Entailment:
    """One copy in a process."""
    return Entailment(name, device)
