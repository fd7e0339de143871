"""The reply of `/predict`, in plain Python values."""

import base64
from collections.abc import Iterable
from typing import Any

from ..api.reply import DECISION_COLUMNS
from .planning import RequestPlan
from .results import Row, State, best_rows

# Each is in the reply if the request gave its rows a value.
_AS_IN_A_ROW = ("n_tokens", "hit_cap", "finish_reason", "logprobs", "greedy", "unfamiliar", "answer_id")


def encode_state(state: State, encoding: str) -> list[Any] | str:
    if state.ndim > 1:
        return [encode_state(vector, encoding) for vector in state]
    return base64.b64encode(state.astype("<f4").tobytes()).decode() if encoding == "base64" else state.tolist()


def build_reply(plan: RequestPlan, rows: list[Row], arrays: bool) -> dict[str, Any]:
    parameters = plan.parameters
    n = 1 if parameters.decides else parameters.n

    def encoded(states: Iterable[State | None]) -> list[Any]:
        as_they_are = arrays and parameters.encoding != "base64"
        return [s if as_they_are else encode_state(s, parameters.encoding) for s in states if s is not None]

    filled = [name for name in _AS_IN_A_ROW if getattr(rows[0], name) is not None]
    reply: dict[str, Any] = {name: [getattr(row, name) for row in rows] for name in filled}
    reply |= {name: [getattr(row.decision, name) for row in rows] for name in DECISION_COLUMNS.get(parameters.mode, ())}
    reply |= {
        "hidden": encoded(row.hidden for row in rows),
        "layer": plan.facts.depth,
        "normalized": False,
        "position": parameters.position,
        "final_norm": parameters.final_norm,
        "dtype": plan.facts.dtype,
    }
    if parameters.generates:
        reply = {"generated": [row.text for row in rows]} | reply
    if any(row.answer_start for row in rows):
        reply["answer_start"] = [row.answer_start for row in rows]
    if plan.more_layers:
        reply["hidden_by_layer"] = {str(n): encoded(row.hidden_by_layer[n] for row in rows) for n in plan.more_layers}
    if parameters.position == "all":
        reply["positions"] = [row.positions for row in rows]
    if plan.gives_token_ends:
        reply["token_ends"] = [row.token_ends for row in rows]
    if parameters.return_prompt_state:
        reply["prompt_hidden"] = encoded(row.prompt_hidden for row in rows[::n])
    if parameters.return_token_ids:
        reply["prompt_token_ids"] = [row.prompt_ids for row in rows]
        reply["token_ids"] = [row.token_ids for row in rows]
    if plan.verifier:
        reply["score"] = [row.score for row in rows]
    if plan.ranks:
        reply["best"] = best_rows(rows, n)
    if parameters.verifiers:
        reply["scores_by_verifier"] = {n: [row.scores_by_verifier[n] for row in rows] for n in parameters.verifiers}
    if parameters.token_scores:
        reply["token_scores"] = [row.token_scores for row in rows]
    if plan.warning:
        reply["warning"] = plan.warning
    if parameters.generates and isinstance(prompt := plan.asked.given.inputs, str):
        # A client that reads only this must not take a withheld candidate for an answer.
        text = (rows[0].decision.answer or "") if rows[0].decision else rows[0].text
        reply["generated_text"] = prompt + text if parameters.return_full_text and not parameters.decides else text
        if parameters.details:
            reply["details"] = _details(rows[0], reply["hidden"][0], parameters.seed)
    return reply


def _details(row: Row, hidden: Any, seed: int | list[int] | None) -> dict[str, Any]:
    """InferenceClient keeps unknown keys here, so the state and the flag travel with the usual ones."""
    return {
        "finish_reason": row.finish_reason,
        "generated_tokens": row.n_tokens,
        "seed": seed[0] if isinstance(seed, list) else seed,
        "prefill": [],
        "tokens": [{"id": t.id, "text": t.text, "logprob": t.logprob, "special": t.special} for t in row.tokens],
        "hidden": hidden,
        "hit_cap": row.hit_cap,
    }
