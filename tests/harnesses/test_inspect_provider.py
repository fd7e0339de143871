import json
import os
import subprocess
import sys

import pytest

from tests.support.models import SMOL
from tests.support.stock import TOLERANCE, Stock, difference

pytestmark = pytest.mark.slow
FRANCE = "What is the capital of France?"
# In a process of its own, which never imports lasttoken: Inspect has to find the provider by its entry point.
SCRIPT = f"""
import json, sys
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log
from inspect_ai.model import GenerateConfig, get_model
from inspect_ai.scorer import includes

samples = [Sample({FRANCE!r}, target="Paris"), Sample("Tell me a long story."), Sample("word " * 9000)]
models = {{
    "ours": get_model("lasttoken/smol", base_url=sys.argv[1]),
    "stock": get_model("openai-api/local/smol"),
    "two": get_model("lasttoken/smol", config=GenerateConfig(num_choices=2, temperature=1, seed=1)),
}}
found = {{}}
for name, model in models.items():
    (log,) = eval(Task(samples, scorer=includes()), model=model, max_tokens=8, max_retries=0, display="none")
    assert log.status == "success", log.error
    saved = read_eval_log(log.location).samples
    found[name] = [sample.output.model_dump() | {{"grade": sample.scores["includes"].value}} for sample in saved]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def outputs(smol_server, tmp_path_factory):
    work = tmp_path_factory.mktemp("inspect")
    urls = {"LOCAL_BASE_URL": f"{smol_server}/v1", "LOCAL_API_KEY": "unused", "LASTTOKEN_BASE_URL": f"{smol_server}/v1"}
    env = os.environ | urls | {"XDG_DATA_HOME": str(work), "XDG_CACHE_HOME": str(work)}
    done = subprocess.run(
        [sys.executable, "-c", SCRIPT, smol_server], cwd=work, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("provider", ["ours", "stock"])
def test_answers_and_stop_reasons_reach_the_log(outputs, provider):
    france = outputs[provider][0]
    assert (france["completion"], france["grade"]) == ("The capital of France is Paris.", "C")
    assert france["usage"]["output_tokens"] == 8
    reasons = [output["choices"][0]["stop_reason"] for output in outputs[provider]]
    assert reasons == ["stop", "max_tokens", "model_length"]


def test_our_provider_logs_the_state_and_the_flag(outputs):
    france, story, too_long = (output["metadata"] for output in outputs["ours"])
    assert (france["hit_cap"], story["hit_cap"], too_long) == (0, 1, None)
    stock = Stock.of(SMOL)
    ids = stock.chat_ids(FRANCE) + stock.tokenizer.encode("The capital of France is Paris.<|im_end|>")
    assert difference(france["hidden"], stock.states(ids)[-1][-1]) <= TOLERANCE


def test_each_of_several_choices_has_its_state(outputs):
    story = outputs["two"][1]
    first, second = story["metadata"]["choices"]
    assert story["metadata"]["hidden"] == first["hidden"] != second["hidden"]
    assert [choice["message"]["metadata"] for choice in story["choices"]] == [None, None]
