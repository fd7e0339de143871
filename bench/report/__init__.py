"""A results file as Markdown."""

from fractions import Fraction
from pathlib import Path

from ..results import Results
from . import comparison, details

_SECTIONS = {
    "Throughput": comparison.throughput,
    "Ratios": comparison.ratios,
    "Batches": comparison.batches,
    "States": details.accuracy,
    "Memory": details.memory,
    "Served load": details.load,
    "Long work": details.long_work,
    "Matrix products alone": details.products,
    "Work done": comparison.work_done,
    "Not measured": details.failures,
}


def render_report(results: Results) -> str:
    blocks = [_conditions(results)]
    for title, render in _SECTIONS.items():
        if body := list(filter(None, render(results))):
            blocks += [f"## {title}", *body]
    return "\n\n".join(blocks)


def _conditions(results: Results) -> str:
    plan = results.plan
    model = "A model with random weights" if plan["random_weights"] else f"`{plan['model']}`"
    prompts = f"Prompts from `{Path(plan['data']).name}`" if plan["data"] else "Made-up prompts"
    sentences = [f"{model} on {results.machine}.", f"{prompts}."]
    if plan["share"] < 1:
        sentences.append(f"{Fraction(plan['share']).limit_denominator()} of the rows, and of the long work's length.")
    if plan["max_new_tokens"]:
        sentences.append(f"Answers cut at {plan['max_new_tokens']} tokens.")
    if plan["one_at_a_time"]:
        sentences.append("The contenders ran one after another, not in turns.")
    if plan["overrides"]:
        sentences.append(f"Overridden settings: `{plan['overrides']}`.")
    if results.replaced:
        sentences.append(f"Measured in a later run: {', '.join(results.replaced)}.")
    return " ".join(sentences)
