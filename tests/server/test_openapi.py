import subprocess
import sys
from pathlib import Path

import pytest

from lasttoken.service import Service
from tests.server.serving import served
from tests.support.models import save_tiny

SMALL = {"num_hidden_layers": 1, "max_position_embeddings": 64}  # whatever is asked for ends soon


def test_every_example_is_answered(scripted):
    document = scripted.get("/openapi.json").json()
    posts = {path: item["post"] for path, item in document["paths"].items() if "post" in item and "admin" not in path}
    posts.pop("/feedback", None)  # its example names an answer that was never given
    assert len(posts) == 9
    for path, operation in posts.items():
        for example in operation["requestBody"]["content"]["application/json"]["schema"]["examples"]:
            assert scripted.post(path, json=example).status_code == 200, path


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(scripted_settings, tmp_path):
    settings = scripted_settings.model_copy(
        update={"model": save_tiny(tmp_path / "model", "llama", **SMALL), "max_rows": 8}
    )
    service = Service(settings)
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --phases examples,fuzzing --max-examples 10 --seed 1 --exclude-path-regex ^/admin"
    options += " --suppress-health-check all --generation-database none --request-timeout 120"
    with served(settings, service) as http:
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{http.url}/openapi.json", *options.split()]
        run = subprocess.run(command, cwd=tmp_path, capture_output=True, timeout=300, text=True)
    service.close()
    assert run.returncode == 0, run.stdout[-5000:] + run.stderr
