"""Every causal architecture that transformers maps, against its stock forward. `scripts/sweep` runs this."""

import argparse
import logging
import sys
import tempfile
import warnings
from collections import defaultdict

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lasttoken.core.errors import LoadFailed, one_line
from tests.support.architectures import largest_error, save_architecture, stock_state
from tests.support.services import service_on
from tests.support.stock import TOLERANCE

WRAPPERS = ("mistral3", "qwen3_vl", "qwen3_vl_moe")
_NOT_BUILT, _REFUSED, _WRONG = "Stock cannot build or run the tiny model", "Refused", "WRONG"


def judge(model_type, folder):
    """A verdict, and its reason."""
    try:
        model = save_architecture(folder, model_type)
        for tokens in ([10], list(range(10, 100))):
            if not stock_state(model, tokens)[0].isfinite().all():
                raise ValueError("its states are not finite")
    except Exception as error:
        return _NOT_BUILT, one_line(error)
    try:
        with service_on(folder, max_batch_tokens=48) as service:
            info, error = service.info(), largest_error(service, model)
    except LoadFailed as refusal:
        return _REFUSED, str(refusal).replace(folder, model_type)
    except Exception as error:
        return _WRONG, repr(error)
    way = "packed" if info["runner"] == "packed" else f"stock, {info['runner_reason'].rpartition('it runs ')[2]}"
    return f"Exact: {way}" if error <= TOLERANCE else _WRONG, f"{error:.1e}; {info['kernels']}; {info['runner_reason']}"


def main():
    parser = argparse.ArgumentParser("scripts/sweep", description=__doc__)
    parser.add_argument("model_types", nargs="*", default=sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS}))
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()
    by_verdict = defaultdict(list)
    for model_type in parser.parse_args().model_types:
        with tempfile.TemporaryDirectory() as folder:
            verdict, reason = judge(model_type, folder)
        by_verdict[verdict].append(model_type)
        print(f"{model_type}: {verdict}: {reason:.300}", file=sys.stderr, flush=True)

    print(f"transformers {transformers.__version__}\n\n| Result | Count | Model types |\n| --- | --- | --- |")
    for verdict, names in sorted(by_verdict.items()):
        print(f"| {verdict} | {len(names)} | {', '.join(names)} |")
    runnable = sum(len(names) for verdict, names in by_verdict.items() if verdict != _NOT_BUILT)
    exact = sum(len(names) for verdict, names in by_verdict.items() if verdict.startswith("Exact"))
    print(f"\n{exact} of the {runnable} that stock runs are exact.")
    sys.exit(_WRONG in by_verdict or exact < 0.9 * runnable)


if __name__ == "__main__":
    main()
