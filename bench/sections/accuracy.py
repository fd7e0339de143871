"""The states that were timed, against a stock unpadded float32 forward over the same token ids."""

from collections.abc import Callable, Iterator
from functools import cache

import torch

from ..models import DEVICE, load_model
from ..plan import CannotRun, Inputs, Plan, Record

Stock = Callable[[tuple[int, ...]], torch.Tensor]


def measure(inputs: Inputs) -> Iterator[Record]:
    timed = [record for record in inputs.records if record.get("samples")]
    if not timed:
        raise CannotRun("no contender that returns states ran before it")
    exact, rounded = _stock(inputs.plan, "float32"), _stock(inputs.plan, "bfloat16")
    for contender in dict.fromkeys(record["part"] for record in timed):
        records = [record for record in timed if record["part"] == contender]
        rows = [(tuple(row["ids"]), torch.tensor(row["state"])) for record in records for row in record["samples"]]
        found = {"kind": "accuracy", "contender": contender, "precision": records[0]["precision"], "rows": len(rows)}
        found["error"] = _largest([state - exact(ids) for ids, state in rows])
        if found["precision"] == "bfloat16":
            found["stock_bfloat16_error"] = _largest([rounded(ids) - exact(ids) for ids, _ in rows])
        yield found


def _largest(differences: list[torch.Tensor]) -> float:
    return torch.stack(differences).abs().max().item()


def _stock(plan: Plan, dtype: str) -> Stock:
    model = cache(lambda: load_model(plan, dtype).base_model)

    @cache
    @torch.inference_mode()
    def last_state(ids: tuple[int, ...]) -> torch.Tensor:
        return model()(torch.tensor([ids], device=DEVICE), use_cache=False).last_hidden_state[0, -1].float().cpu()

    return last_state
