"""`python -m bench` measures, and `python -m bench report` renders the results."""

import argparse
import json
import math
import sys
from contextlib import suppress
from dataclasses import fields
from fractions import Fraction
from pathlib import Path
from typing import Any

from lasttoken.core.errors import LasttokenError

from .contenders import CONTENDERS
from .plan import DEFAULT_MODEL, Plan
from .report import render_report
from .results import load_results
from .run import IN_PROCESS_PARTS, QUICK_PARTS, SECTIONS, SERVED_PARTS, run_benchmark
from .workloads import ALL_NAMES, NAMES

_QUICK_SECONDS = 570


def _existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).absolute()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, got {text}")
    return int(text)


def _share(text: str) -> float:
    with suppress(ValueError, ZeroDivisionError):
        if 0 < Fraction(text) <= 1:
            return float(Fraction(text))
    raise argparse.ArgumentTypeError(f"expected a share above 0 and up to 1, such as 1/4, got {text}")


def _setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"expected NAME=VALUE, got {text}")
    with suppress(ValueError):
        return name, json.loads(value)
    return name, value


def _run(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench", epilog="python -m bench report --help: tables and a chart.")
    add = parser.add_argument
    add("--model", default=DEFAULT_MODEL, help="Hub id or folder (default: %(default)s)")
    add("--data", type=_existing, help='JSONL with "question" and "answer", as GSM8K (default: made-up prompts)')
    add("--out", type=Path, default=Path("bench-results.json"), help="default: %(default)s")
    parts = [*CONTENDERS, *SECTIONS]
    add("--parts", nargs="+", choices=parts, metavar="PART", help=f"contenders and sections: {', '.join(parts)}")
    add("--workloads", nargs="+", choices=ALL_NAMES, default=NAMES, metavar="NAME", help=", ".join(ALL_NAMES))
    add("--quick", action="store_true", help="within ten minutes: --share 1/4, and lasttoken beside two peers")
    add("--share", type=_share, default=1, metavar="FRACTION", help="of the rows, and of the long work's length")
    add("--max-new-tokens", type=_positive, metavar="N", help="cut every answer at so many tokens")
    add("--avx2", action="store_true", help="float32, with every library held to AVX2")
    add("--rounds", type=_positive, default=3, metavar="N", help="timings of each contender on each workload (3)")
    add("--one-at-a-time", action="store_true", help="no turns: for when the contenders do not fit in memory together")
    add("--random-weights", action="store_true", help="in process, offline: a 1.2B Llama, or --model's config.json")
    add("--stock-dtype", choices=["float32", "bfloat16"], help="of transformers (default: the faster in a trial)")
    add("--llama-server", type=_existing, metavar="BINARY")
    add("--llama-gguf", type=_existing, metavar="FILE")
    add("--llama-q8-gguf", type=_existing, metavar="FILE", help="the same model in Q8_0")
    add("--released", type=_existing, metavar="CHECKOUT", help="another checkout of lasttoken, such as a release")
    add("--openvino-model", type=_existing, metavar="PATH", help="a float16 GGUF file, or an exported folder")
    add("--vllm-venv", type=_existing, metavar="FOLDER", help="an environment with vLLM and lasttoken-vllm")
    add("--set", type=_setting, nargs="+", default=[], metavar="NAME=VALUE", help="override contenders' settings")
    add("--repeat-under", type=float, default=60, metavar="SECONDS", help="a longer run is timed once (60)")
    add("--checked-rows", type=_positive, default=4, metavar="N", help="states checked per workload (4)")
    add("--patience", type=_positive, default=900, metavar="SECONDS", help="end a part silent for so long (900)")
    add("--time-limit", type=_positive, default=math.inf, metavar="SECONDS", help="end the whole run")
    if parser.parse_args(arguments).quick:
        parser.set_defaults(share=0.25, time_limit=_QUICK_SECONDS, checked_rows=1)
    options = parser.parse_args(arguments)
    options.one_at_a_time |= options.random_weights  # on a GPU, the engine takes most of the free memory
    chosen = vars(options) | {"overrides": dict(options.set), "workloads": tuple(dict.fromkeys(options.workloads))}
    plan = Plan(**{field.name: chosen[field.name] for field in fields(Plan)})
    asked = options.parts or (
        IN_PROCESS_PARTS if plan.random_weights else QUICK_PARTS if options.quick else SERVED_PARTS
    )
    results = run_benchmark(plan, list(dict.fromkeys(asked)), options.out, options.patience, options.time_limit)
    print(f"\n{render_report(results)}\n\nSaved to {options.out}")


def _report(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser("python -m bench report", description="Prints results as Markdown.")
    parser.add_argument("results", type=_existing, nargs="+", help="parts in a later file replace earlier ones")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="also draw an .svg or .png")
    options = parser.parse_args(arguments)
    if options.chart and options.chart.suffix not in (".svg", ".png"):
        parser.error("--chart must end in .svg or .png")
    results, *later = map(load_results, options.results)
    for other in later:
        results.update(other)
    print(render_report(results))
    if options.chart:
        from .report.chart import draw_chart

        draw_chart(results, options.chart)


def main(arguments: list[str]) -> None:
    try:
        _report(arguments[1:]) if arguments[:1] == ["report"] else _run(arguments)
    except (LasttokenError, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main(sys.argv[1:])
