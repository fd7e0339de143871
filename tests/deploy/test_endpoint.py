import json
import subprocess
import sys
from pathlib import Path

from tests.support.stock import TOLERANCE, Stock, difference

HANDLER = Path(__file__).parents[2] / "handler.py"
PROGRAM = """
import importlib.util, json, sys
spec = importlib.util.spec_from_file_location("handler", sys.argv[1])
module = importlib.util.module_from_spec(spec)
spec.loader.exec_module(module)
handler = module.EndpointHandler(sys.argv[2], dtype="float32")
try:
    handler({"inputs": []})
except ValueError as error:
    refusal = str(error)
reply = handler({"inputs": "Hi", "parameters": {"max_new_tokens": 3, "return_token_ids": True}})
print(json.dumps([reply, refusal, sorted({"fastapi", "ray", "app"} & set(sys.modules))]))
"""


def test_the_root_handler_loads_by_file_path_from_another_directory(tiny_llama, tmp_path):
    command = [sys.executable, "-c", PROGRAM, HANDLER, tiny_llama]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    reply, refusal, unwanted = json.loads(done.stdout)
    expected = Stock.of(tiny_llama).states(reply["prompt_token_ids"][0] + reply["token_ids"][0])[-1][-1]
    assert difference(reply["hidden"][0], expected) <= TOLERANCE
    assert "inputs" in refusal
    assert unwanted == []
    assert list(tmp_path.iterdir()) == []
