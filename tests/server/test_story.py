"""From plain traffic to a promise, its withdrawal and the next version, through a real server and OpenAI's client."""

import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest
import torch
from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM

from tests.support.admin import AdminClient, wait_for
from tests.support.models import SMOL
from tests.support.servers import serve
from tests.support.upstreams import mock_upstream

GUESSES = [" red", " green", " blue", " black", " white", " brown"]
ANSWERS = {" cats": [" fur"], " stars": GUESSES, " dogs fish": [" legs"]}
BEFORE, AFTER = {" cats": 40, " stars": 35, " dogs": 25}, {" cats": 45, " stars": 10, " fish": 45}
LEVEL = {"accuracy": 0.8}
NUMBERS = itertools.count(1000)


def save_model(folder):
    """A real Llama that is right about cats and dogs, guesses about stars, and takes fish for dogs.

    Its next token follows from the last one. Attention copies the mean of all tokens to axes that only a state shows.
    """
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=False, eos_token_id=tokenizer.eos_token_id, **sizes)
    )
    with torch.no_grad():
        layer, embeddings, head = model.model.layers[0], model.model.embed_tokens.weight, model.lm_head.weight
        attention = layer.self_attn
        for weight in (attention.q_proj.weight, attention.o_proj.weight, layer.mlp.down_proj.weight, embeddings, head):
            weight.zero_()
        embeddings[:, 3] = 1
        embeddings[:, 4:16] = 0.2 * torch.randn(len(tokenizer), 12, generator=torch.Generator().manual_seed(0))
        head[tokenizer.eos_token_id, 3] = 6
        attention.v_proj.weight.copy_(torch.eye(32))
        attention.o_proj.weight[16:, :16] = 0.2 * torch.eye(16)
        for axis, (topic, answers) in enumerate(ANSWERS.items()):
            embeddings[tokenizer.encode(topic)] = torch.eye(32)[axis]
            head[tokenizer.encode("".join(answers)), axis] = 4
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def is_right(question, answer):
    return int((question.split()[-1], answer.strip()) in {("cats", "fur"), ("dogs", "legs")})


def ask(client, model, mix, count):
    """The client raises at any error."""
    topics = random.Random(count).choices(list(mix), list(mix.values()), k=count)
    questions = [f"Question {next(NUMBERS)} about{topic}" for topic in topics]

    def one(question):
        reply = client.chat.completions.create(model=model, messages=[{"role": "user", "content": question}])
        return reply.choices[0].model_copy(update={"label": is_right(question, reply.choices[0].message.content)})

    with ThreadPoolExecutor(8) as threads:
        return list(threads.map(one, questions))


def train(admin, store, **settings):
    for kind, values in [
        ("collect", {"traffic": True, "output": store, "n": 4, "grading": "contains", "max_new_tokens": 4, **settings}),
        ("train-verifier", {"store": store, "name": "pets", "num_epochs": 1}),
    ]:
        job = admin.ended(admin.submit(kind, **values))
        assert job["state"] == "succeeded", job
    return job["report"]


def review(admin, until):
    """As a person would, a page at a time."""
    now, labels = admin.get("/review/pets", params=LEVEL).raise_for_status().json(), 0
    while not until(now):
        assert now["items"], now["message"]
        marks = {each["answer_id"]: is_right(each["question"], each["answer"]) for each in now["items"]}
        now = admin.post("/review/pets", params=LEVEL, json={"labels": marks}).raise_for_status().json()
        labels += len(marks)
    return now, labels


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def judge(body):
        return "VERDICT: RIGHT" if "fur" in body["messages"][-1]["content"] else "VERDICT: WRONG"

    model = save_model(tmp_path_factory.mktemp("model"))
    with mock_upstream(judge) as mock:
        flags = ["--dtype", "float32", "--kernels", "torch", "--threads", 1, "--upstream", mock.entry("wise")]
        with serve("--model", model, "--record-plain", *flags) as server:
            yield server


def test_record_train_review_serve_withdraw_retrain_and_promote(server):
    admin, http = AdminClient(server), httpx.Client(base_url=server.url)
    client, promised = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0), "answer:pets@0.8"

    def described():
        return http.get("/verifiers/pets").raise_for_status().json()

    def send(model, mix, count):
        recorded = admin.get("/traffic").json()["answers"]
        choices = ask(client, model, mix, count)
        wait_for(lambda: admin.get("/traffic").json()["answers"] == recorded + count, 20)
        return choices

    def accuracy(choices):
        given = [each.label for each in choices if each.reason is None]
        return sum(given) / len(given), len(given) / len(choices)

    send("plain", BEFORE, 400)
    assert "offers no level yet" in train(admin, "first")["verdict"]
    now, labels = review(admin, lambda now: now["state"] == "on_offer")
    assert labels <= 200 and now["items"] == []
    right, coverage = accuracy(send(promised, BEFORE, 60))
    assert right >= 0.8 and coverage > 0.4
    review(admin, lambda now: now["audit"]["labelled"] >= 20)
    assert described()["version"] == 1 and described()["audit"][0]["state"] != "broken"

    choices = send(promised, AFTER, 150)
    assert accuracy(choices)[0] < 0.7
    for each in (each for each in choices if each.reason is None):
        thumb = {"answer_id": each.answer_id, "label": each.label}
        http.post("/feedback", json=thumb).raise_for_status()
    assert described()["audit"][0]["state"] != "broken"
    review(admin, lambda now: now["withdrawn"])
    assert (described()["audit"][0]["state"], described()["accuracies"]) == ("broken", [])
    assert 'lasttoken_audit_state{accuracy="0.8",state="broken",verifier="pets"} 1' in http.get("/metrics").text
    assert {each.reason for each in send(promised, AFTER, 300)} == {"withdrawn"}

    train(admin, "second", traffic_of="pets")
    assert described()["version"] == 1
    now, labels = review(admin, lambda now: now["state"] == "on_offer")
    assert now["version"] == 2 and labels <= 200 and "Promote version 2" in now["message"]
    admin.post("/library/verifiers/pets/promote", json={"version": 2}).raise_for_status()
    right, coverage = accuracy(send(promised, AFTER, 60))
    assert described()["version"] == 2 and right >= 0.8 and coverage > 0.25

    judged = admin.post("/review/pets", params=LEVEL | {"limit": 10}, json={"judge": "wise"}).raise_for_status()
    assert judged.json()["audit"]["labelled"] == 10 and judged.json()["audit"]["right"] >= 8

    admin.post("/library/verifiers/pets/promote", json={"version": 1}).raise_for_status()
    assert {each.reason for each in send(promised, AFTER, 3)} == {"withdrawn"}


def test_bad_requests_name_their_cause_and_recorded_traffic_can_be_deleted(server):
    admin, http = AdminClient(server), httpx.Client(base_url=server.url)
    (id,) = http.post("/predict", json={"inputs": "Question about cats"}).json()["answer_id"]
    assert http.post("/feedback", json={"answer_id": id, "label": 1}).status_code == 200
    assert admin.get(f"/traffic/{id}").json()["feedback"] == 1
    for reply, status, cause in [
        (http.post("/feedback", json={"answer_id": id, "label": 2}), 422, "label"),
        (http.post("/feedback", json={"answer_id": "ans_0", "label": 1}), 404, "ans_0"),
        (http.get("/admin/traffic"), 401, "admin key"),
        (http.get("/admin/review/pets?accuracy=0.8"), 401, "admin key"),
        (admin.get("/review/absent?accuracy=0.8"), 404, "No verifier is named absent"),
        (admin.get("/review/pets?accuracy=nan"), 422, "accuracy"),
        (admin.post("/review/pets", json={"finish": True}), 422, "accuracy"),
        (admin.get("/files/traffic/traffic.sqlite"), 422, "server's own"),
    ]:
        assert (reply.status_code, cause in reply.text) == (status, True), reply.text
    assert admin.delete("/traffic").json()["deleted"] > 0
    assert admin.get(f"/traffic/{id}").status_code == 404
