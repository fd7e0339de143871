"""Two replicas on a real local Ray cluster, beside one plain process. The tests that kill come last."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import numpy as np
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from lasttoken import Client
from lasttoken.review.traffic import Traffic
from lasttoken.store.states import StateStore
from tests.support.admin import AdminClient, is_gone, wait_for
from tests.support.corpora import DELIMITER, contents, prose, small_tokenizer
from tests.support.random_verifier import write_verifier
from tests.support.servers import serve

pytestmark = pytest.mark.slow
KEY = "key-for-the-cluster"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("cluster")


@pytest.fixture(scope="module")
def servers(tiny_llama, data):
    flags, env = ["--model", tiny_llama, "--dtype", "float32", "--kernels=torch"], {"LASTTOKEN_API_KEY": KEY}
    flags += ["--max-open-reply-bytes", 2**25]
    with (
        serve(*flags, "--replicas", 2, "--record-plain", "--data-dir", data, env=env, wait=False) as cluster,
        serve(*flags, "--allowed-dirs", data, env=env) as single,
    ):
        cluster.wait_until_healthy()
        yield cluster, single
        processes = psutil.Process(cluster.process.pid).children(recursive=True)
    wait_for(lambda: all(map(is_gone, processes)), seconds=30)


@pytest.fixture
def cluster(servers):
    with httpx.Client(base_url=servers[0].url, headers=WITH_KEY, timeout=120) as client:
        yield client


@pytest.fixture
def single(servers):
    with httpx.Client(base_url=servers[1].url, headers=WITH_KEY, timeout=120) as client:
        yield client


def question(number, **parameters):
    sampling = {"max_new_tokens": 24, "temperature": 0.8, "seed": number}
    return {"inputs": f"What is {number} + 1?", "parameters": sampling | parameters}


def ask_all(client, bodies):
    with ThreadPoolExecutor(len(bodies)) as pool:
        return list(pool.map(lambda body: client.post("/predict", json=body).raise_for_status().json(), bodies))


def per_replica(client, name):
    samples = (
        each for family in text_string_to_metric_families(client.get("/metrics").text) for each in family.samples
    )
    found = sorted((each.labels["replica"], each.value) for each in samples if each.name == f"lasttoken_{name}")
    return np.array([value for _, value in found])


def assert_same(reply, expected):
    assert np.abs(np.array(reply["hidden"]) - expected["hidden"]).max() < 1e-3
    assert reply | (apart := {"hidden": None, "answer_id": None}) == expected | apart


def test_replies_equal_one_process_and_both_replicas_batch(cluster, single):
    bodies = [question(number, max_new_tokens=48) for number in range(48)]
    steps, rows = per_replica(cluster, "steps_total"), per_replica(cluster, "batch_rows_total")
    replies = ask_all(cluster, bodies)
    mean_batch = (per_replica(cluster, "batch_rows_total") - rows) / (per_replica(cluster, "steps_total") - steps)
    assert len(mean_batch) == 2 and (mean_batch > 5).all()
    for reply, expected in zip(replies, ask_all(single, bodies), strict=True):
        assert_same(reply, expected)


def test_our_cluster_has_no_api_server_to_ask_cloud_metadata_addresses(servers):
    commands = []
    for process in psutil.Process(servers[0].process.pid).children(recursive=True):
        with suppress(psutil.Error):
            commands += process.cmdline()
    assert any(word.endswith("gcs_server") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)


def test_other_routes_and_refusals_equal_one_process(cluster, single):
    for method, path, options in [
        ("GET", "/tokenizer_info", {}),
        ("POST", "/tokenize", {"json": {"prompt": "A cat sat."}}),
        ("POST", "/predict", {"json": {"inputs": []}}),
        ("POST", "/v1/completions", {"content": b"{"}),
        ("POST", "/predict", {"json": question(0), "headers": {"Authorization": "Bearer wrong"}}),
        ("GET", "/admin/jobs", {}),
    ]:
        reply, expected = (client.request(method, path, **options) for client in (cluster, single))
        assert (reply.status_code, reply.json()) == (expected.status_code, expected.json())
    assert cluster.get("/v1/models").json()["data"][0]["id"] == single.get("/info").json()["model"]


def test_a_stream_joins_to_the_plain_text(cluster):
    body = {"model": "any", "prompt": "A cat", "max_tokens": 16, "temperature": 0}
    lines = cluster.post("/v1/completions", json=body | {"stream": True}).text.splitlines()
    events = [json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: {")]
    plain = cluster.post("/v1/completions", json=body).json()["choices"][0]["text"]
    assert "".join(event["choices"][0]["text"] for event in events) == plain != ""


def test_a_replica_knows_which_client_calls(cluster):
    body = {"model": "any", "input": "Hi", "max_output_tokens": 16, "stream": True}
    assert "rs_text_" in cluster.post("/v1/responses", json=body, headers={"User-Agent": "ai-sdk/openai"}).text


def test_a_caller_who_leaves_frees_the_replica(cluster):
    before = per_replica(cluster, "generated_tokens_total").sum()
    with cluster.stream("POST", "/predict", json=question(0, max_new_tokens=2000, n=8) | {"stream": True}) as reply:
        next(reply.iter_lines())
    wait_for(lambda: not per_replica(cluster, "running").any())
    assert per_replica(cluster, "generated_tokens_total").sum() - before < 8 * 1000


def test_streams_that_nobody_reads_end_at_the_limit_and_small_requests_go_on(cluster):
    options = {"max_new_tokens": 250, "ignore_eos": True, "n": 12, "position": "all", "layers": [0, 1, 2]}
    body = question(0, **options) | {"stream": True}  # about 14 MB, most of it in its last event
    with ExitStack() as unread:
        streams = [unread.enter_context(cluster.stream("POST", "/predict", json=body)) for _ in range(8)]
        wait_for(lambda: not per_replica(cluster, "open_reply_bytes").any(), seconds=120)
        assert cluster.post("/predict", json=question(1)).status_code == 200
        ends = [json.loads(each.read().rstrip().rpartition(b"\n")[2].removeprefix(b"data: ")) for each in streams]
    assert {end.get("error_type") for end in ends} == {None, "overloaded"}
    assert b'"hidden"' in cluster.post("/predict", json=body).content


def test_a_new_verifier_reaches_every_replica(cluster, data):
    write_verifier(data / "verifiers" / "new", ask_all(cluster, [question(1)])[0])
    before = per_replica(cluster, "steps_total")
    replies = ask_all(cluster, [{"inputs": "A cat", "parameters": {"mode": "embed", "verifier": "new"}}] * 32)
    assert (per_replica(cluster, "steps_total") > before).all()
    assert np.ptp([reply["score"] for reply in replies]) < 1e-4


def test_what_any_replica_answers_is_recorded_and_takes_feedback(cluster, data):
    before = per_replica(cluster, "steps_total")
    for reply in ask_all(cluster, [question(number) for number in range(16)]):
        cluster.post("/feedback", json={"answer_id": reply["answer_id"][0], "label": 1}).raise_for_status()
    assert (per_replica(cluster, "steps_total") > before).all()
    recorded = Traffic(data).details(reply["answer_id"][0])
    assert recorded["input"] == question(15)["inputs"]


def kill_a_task(server):
    def busy_worker():
        for process in psutil.Process(server.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "_run_shard" in " ".join(process.cmdline()):
                    process.kill()
                    return True

    wait_for(busy_worker, seconds=120)


def run_on_both(servers, kind, **settings):
    """The cluster's run loses a Ray worker."""
    with AdminClient(servers[0]) as spread, AdminClient(servers[1]) as local:
        jobs = [(admin, admin.submit(kind, **settings)) for admin in (spread, local)]
        spread.wait_until(jobs[0][1], lambda job: job["progress"]["done"] > 0)
        kill_a_task(servers[0])
        for admin, job_id in jobs:
            job = admin.ended(job_id)
            assert job["state"] == "succeeded", job


def test_tokenize_survives_a_killed_worker(servers, data):
    small_tokenizer().save_pretrained(data / "tokenizer")
    documents = [prose(seed, 4000, more=["</s>"]) for seed in range(20)]
    (data / "corpus.txt").write_text(DELIMITER.join(documents * 50))
    paths = {"input_file": str(data / "corpus.txt"), "model_id": str(data / "tokenizer")}
    run_on_both(servers, "tokenize", **paths, output_prefix="tokens/data", format="packed", workers=2)
    assert contents(data / "tokens") == contents(servers[1].folder / "data" / "tokens") != {}


def test_collect_survives_a_killed_worker(servers, data):
    rows = [{"question": f"What is {number} + 1?", "answers": [str(number + 1)]} for number in range(192)]
    (data / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = {"input_file": str(data / "questions.jsonl"), "n": 2, "max_new_tokens": 8, "concurrency": 2}
    run_on_both(servers, "collect", **settings, output="store", trial=False)
    spread, local = StateStore(data / "store"), StateStore(servers[1].folder / "data" / "store")
    assert len(spread) == 2 * len(rows)
    assert [(row.id, row.text, row.label) for row in spread] == [(row.id, row.text, row.label) for row in local]
    assert np.abs(spread.hidden - local.hidden).max() < 1e-3


def test_a_retrying_client_loses_nothing_to_a_killed_replica(servers, cluster, single):
    bodies = [question(number, max_new_tokens=96) for number in range(24)]
    victim = psutil.Process(cluster.get("/info").json()["replicas"][0]["pid"])
    with Client(servers[0].url, KEY) as client, ThreadPoolExecutor(len(bodies)) as pool:
        replies = pool.map(lambda body: client.post("/predict", body), bodies)
        wait_for(lambda: per_replica(cluster, "running").all())
        victim.kill()
        for reply, expected in zip(replies, ask_all(single, bodies), strict=True):
            assert_same(reply, expected)
    assert 'route="/predict",status="503"' in cluster.get("/metrics").text
    wait_for(lambda: len(per_replica(cluster, "running")) == 2)
