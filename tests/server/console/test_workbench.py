"""From a file to an answer in the console, and the library."""

import json
from dataclasses import replace

import httpx
import numpy as np
import pytest

from lasttoken import StateStore, Verifier
from lasttoken.answer.guarantee import Cut, Guarantee
from lasttoken.answer.policy import Policy
from lasttoken.client.stored import states_of
from lasttoken.store.writer import StoreWriter
from lasttoken.verifier.recipe import Recipe
from tests.server.console.browsing import (
    MARKUP,
    field_called,
    fill_in,
    fits_a_phone,
    follow,
    press,
    unlock,
    upload,
    visit,
)
from tests.support.random_verifier import write_verifier
from tests.support.stores import ORIGIN, planted, sample, write_store

expect = pytest.importorskip("playwright.sync_api", reason="The console's tests need the dev extra").expect


def start(page, ending):
    press(page, "Start")
    expect(page.locator("#job-state")).to_have_text(ending)
    return page.url


def test_the_root_and_the_log_lead_to_the_console(server):
    assert httpx.get(server.url, follow_redirects=True).url == f"{server.url}/console"
    assert f"The console is at {server.url}/console" in server.log()


def test_from_a_file_with_a_bad_row_to_an_evaluation(page, server):
    rows = [{"text": f"Text {number}", "label": number % 2, "topic": "ab"[number // 4]} for number in range(8)]
    good = "".join(json.dumps(row) + "\n" for row in rows)
    visit(page, "Library")
    upload(page, "quiz.jsonl", good + '{"text": "Last", "label": "maybe"}\n{"text": "More", "label": "perhaps"}')
    press(page, "Collect from quiz.jsonl")
    expect(field_called(page, "output")).to_have_value("quiz")
    press(page, "Start")
    expect(page.locator("#start-error")).to_contain_text("quiz.jsonl, line 9: the label must be 1 or 0")
    expect(page.locator("#start-error")).to_contain_text("line 10")
    assert str(server.folder) not in page.locator("#jobs-view").inner_text()

    fill_in(page, preview="true", skip_bad_rows="true")
    start(page, "succeeded")
    expect(page.locator("#preview-rows pre").first).to_contain_text("Text 0")
    expect(page.locator("#job-alerts")).to_contain_text("quiz.jsonl, line 9")
    assert fits_a_phone(page)

    press(page, "Collect these rows")
    expect(field_called(page, "preview")).to_have_value("false")
    start(page, "succeeded")
    press(page, "Train a verifier on quiz")
    expect(field_called(page, "name")).to_have_value("quiz")
    follow(page, "collect quiz")
    press(page, "Evaluate verifiers on quiz")
    expect(field_called(page, "verifiers")).to_be_focused()
    fill_in(page, **{"Add to verifiers": "judge", "by": "topic"})
    expect(field_called(page, "verifiers")).to_have_value("judge")
    start(page, "succeeded")
    expect(page.locator("#job-verdict")).to_contain_text("has the highest AUROC")
    press(page, "Open report")
    expect(page.frame_locator("iframe").get_by_role("heading", name="AUROC by topic")).to_be_visible()
    assert fits_a_phone(page)
    visit(page, "Library")
    follow(page, "evaluations/quiz/judge/report.html")
    expect(page.frame_locator("#entry-body iframe").get_by_role("heading", name="AUROC by topic")).to_be_visible()
    assert fits_a_phone(page)


@pytest.mark.slow
def test_a_mended_file_resumes_its_job_and_the_stored_one_stays(page, admin, api, server):
    broken = '{"text": "One."}\n{"text": broken\n'
    admin.put("/files/corpus.jsonl", content=broken).raise_for_status()
    settings = {"input_file": "corpus.jsonl", "format": "packed", "output_prefix": "corpus"}
    job = admin.ended(admin.submit("tokenize", model_id=api.get("/info").json()["model"], **settings))
    page.goto(f"{server.url}/console#jobs/{job['id']}")
    mended = {"name": "any.jsonl", "mimeType": "text/plain", "buffer": broken.replace("broken", '"Two."}').encode()}
    field_called(page, "A mended corpus.jsonl").set_input_files(mended)
    press(page, "Resume with it")
    expect(page.locator("#job-state")).to_have_text("succeeded")
    assert (server.folder / "data/corpus.jsonl").read_text() == broken


def test_collect_from_keeps_what_was_typed_and_offers_a_verifiers_recipe(page, server):
    visit(page, "Jobs")
    fill_in(page, prompt_template="Q: {question}", max_new_tokens=7, traffic="true")
    upload(page, "kept.csv", "question,answer\nWhy?,So\n")
    press(page, "Collect from kept.csv")
    wanted = {"input_file": "kept.csv", "prompt_template": "Q: {question}", "max_new_tokens": "7", "traffic": "false"}
    for name, value in wanted.items():
        expect(field_called(page, name)).to_have_value(value)
    offered = "node => [...node.list.options].map(option => option.value)"
    assert "judge" in field_called(page, "recipe_of").evaluate(offered)


def test_the_time_left_is_rounded_and_goes_when_it_is_not_known(page):
    progress = {"done": 10, "total": 90, "unit": "rows", "rate": None, "seconds_left": 31}
    job = {"id": "a", "kind": "collect", "state": "running", "settings": {}, "created_at": 0, "progress": progress}
    page.route("**/admin/jobs?*", lambda route: route.fulfill(json={"jobs": [job]}))
    visit(page, "Jobs")
    for seconds, said in [(31, " · about 40 s left"), (200, " · about 3 min left"), (None, "")]:
        progress["seconds_left"] = seconds
        expect(page.locator("#job-list .muted span").first).to_have_text(f"10 of 90 rows{said}")


def test_overwrite_is_for_one_job_and_the_replaced_job_says_so(page, admin, server):
    write_store(server.folder / "data/source", [sample(0, "a", 0, references=["a"])], {4: np.ones((1, 2))})
    first = admin.submit("relabel", store="source", output="copy", grading="exact")
    admin.ended(first)
    visit(page, "Jobs")
    fill_in(page, Kind="relabel", store="source", output="copy", grading="exact")
    press(page, "Start")
    expect(field_called(page, "overwrite")).to_be_focused()
    fill_in(page, overwrite="true")
    second = start(page, "succeeded").rpartition("/")[2]
    visit(page, "Jobs")
    expect(field_called(page, "overwrite")).to_have_value("false")
    expect(page.locator("#job-list li", has_text=first)).to_contain_text("relabel copyreplaced")
    assert fits_a_phone(page)

    page.goto(f"{server.url}/console#jobs/{first}")
    expect(page.locator("#job-notice")).to_have_text(f"copy has been replaced by job {second}.")
    expect(page.get_by_role("button", name="Download outputs")).to_have_count(0)
    press(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#job-list li", has_text=second)).to_be_visible()
    assert admin.get(f"/jobs/{first}").status_code == 404


def test_the_library_shows_a_file_and_asks_before_it_deletes(page, admin):
    name = f"in/{MARKUP} #1 100% é.csv"
    visit(page, "Library")
    fill_in(page, Folder="in")
    upload(page, name[3:], f"question\n{MARKUP}\n")
    follow(page, name)
    expect(page.locator("#entry-body pre")).to_contain_text(MARKUP)
    assert fits_a_phone(page)

    visit(page, "Library")
    expect(page.locator("#verifiers-list")).to_contain_text("judge")
    assert fits_a_phone(page)
    fill_in(page, **{"Filter by name": "100% é.csv"})
    expect(page.locator("#verifiers-list")).to_have_text("None by that name.")
    for keys in (["Enter"], ["Escape"], ["Tab", "Enter"]):
        assert admin.get("/library", params={"contains": name}).json()["files"]
        press(page, f"Delete {name}")
        expect(page.get_by_role("dialog")).to_contain_text(f"Delete the file {name}?")
        assert keys != ["Escape"] or fits_a_phone(page)
        for key in keys:
            page.keyboard.press(key)
        expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator("#files-list")).to_have_text("None by that name.")
    expect(page.locator("#files-heading")).to_be_focused()

    for inner in ("old/a.txt", "old/deeper/b.txt"):
        admin.put(f"/files/{inner}", content="text").raise_for_status()
    fill_in(page, **{"Filter by name": "old"})
    press(page, "Delete the folder old")
    expect(page.get_by_role("dialog")).to_contain_text("It holds 2 files.")
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#files-list")).to_have_text("None by that name.")


def test_a_store_is_browsed_corrected_and_deleted(page, server):
    samples, states, _ = planted(groups=12)
    samples[21] = sample(5, MARKUP, 0, question="Which?", references=["That", "This"], columns={"topic": MARKUP})
    path = write_store(server.folder / "data/runs/a #1", samples, states)
    visit(page, "Library")
    follow(page, "runs/a #1")
    expect(page.locator("#store-place")).to_have_text("Rows 0 to 19")
    press(page, "Next")
    expect(page.locator("#store-place")).to_have_text("Rows 20 to 39")
    expect(page.locator("#store-rows li", has_text="row 24")).to_contain_text("cut off so it has no label")

    fill_in(page, **{"Text or id": "question", "Look in": "answers"})
    expect(page.locator("#store-place")).to_have_text("No rows match.")
    fill_in(page, **{"Text or id": "onerror", "Show": "wrong"})
    page.reload()
    expect(page.locator("#store-place")).to_have_text("Rows 21 to 21; the search finds 1 row in all")
    page.context.set_offline(True)
    press(page, "Right")
    expect(page.locator("#store-rows .error")).to_contain_text("This may not have been saved.")
    page.context.set_offline(False)
    press(page, "Right")
    expect(page.get_by_role("button", name="Right", pressed=True)).to_be_focused()
    assert StateStore(path).labels[21] == 1
    expect(page.locator("#store-facts")).to_contain_text(f"{int(np.nansum(StateStore(path).labels))} right")
    assert fits_a_phone(page)

    press(page, "Delete")
    page.get_by_role("dialog").get_by_role("button", name="Delete").press("Enter")
    expect(page.locator("#library-view")).to_be_visible()
    assert not path.exists()
    page.go_back()
    expect(page.locator("#trouble")).to_contain_text("No store is called")
    expect(page.locator("#store-settings")).to_be_empty()


def test_a_stores_page_follows_it_as_it_is_written_and_replaced(page, server):
    path, vector = server.folder / "data/growing", {"hidden": np.ones((1, 2))}
    with StoreWriter(path, {}) as writer:
        writer.append([sample(0, "first", 0)], states_of(ORIGIN | vector))
        writer.commit()
        page.goto(f"{server.url}/console#library/stores/growing")
        expect(page.locator("#store-facts")).to_contain_text("unfinished")
        writer.append([sample(1, "second", 1)], states_of(ORIGIN | vector))
        writer.commit(complete=True)
    expect(page.locator("#store-rows li")).to_have_count(2)
    expect(page.locator("#store-facts")).not_to_contain_text("unfinished")
    other = write_store(server.folder / "other", [sample(0, "another", 0)], {4: np.ones((1, 2))})
    path.rename(server.folder / "earlier")
    other.rename(path)
    expect(page.locator("#store-rows li")).to_contain_text(["another"])


def test_a_new_verifier_is_listed_fills_in_its_recipe_and_answers(page, api, server):
    reply = api.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 2}}).json()
    recipe = Recipe(prompt_template="Q: {question}\nA:", chat=False, n=4, max_new_tokens=200, stop=list("aeiou<"))
    guarantee = Guarantee(questions=99, share=0.2, samples=3, cuts=[Cut(threshold=1, answered=40, right=36, bound=0.8)])
    folder = server.folder / "data/verifiers/fresh"
    parts = {"recipe": recipe, "policy": Policy(n=4), "guarantee": guarantee, "trained_on": "generated answers"}
    verifier = replace(write_verifier(server.folder / "unlisted", reply), **parts)
    verifier.save(folder)

    def asked():
        with page.expect_response("**/predict") as response:
            press(page, "Ask")
        expect(page.locator("#ask-summary")).to_contain_text("64 values")
        expect(page.locator("#ask-warning")).to_be_hidden()
        return response.value

    fill_in(page, Prompt="Why $&?", n=3, seed=1, verifier="fresh")
    expect(field_called(page, "n")).to_have_value("3")
    press(page, "Use its recipe")
    expect(field_called(page, "n")).to_have_value("4")
    expect(field_called(page, "max_new_tokens")).to_have_value("200")
    sent = asked().request.post_data_json
    assert (sent["inputs"], sent["parameters"]["stop"]) == ("Why $&?", recipe.stop)

    fill_in(page, mode="answer")
    for accuracy in ("", "0.8"):
        fill_in(page, accuracy=accuracy)
        response = asked()
        own = {"mode": "answer", "verifier": "fresh", "seed": 1} | ({"accuracy": float(accuracy)} if accuracy else {})
        assert response.request.post_data_json == {"inputs": "Why $&?", "parameters": own, "stream": False}
        (answer,) = response.json()["answer"]
        expect(page.locator("#answers .badge").first).to_have_text("abstained" if accuracy else "answered")
        assert page.locator(".answer").text_content() == (
            "No answer: its confidence is too low for that accuracy." if accuracy else answer
        )
        expect(page.locator("#answers .confidence b")).to_have_text(f"{response.json()['confidence'][0]:.3f}")
        expect(page.locator("#answers .score")).to_have_count(0)
    for name, said in (("judge", "80%: not on offer"), ("fresh", "80% right, answering about 40%")):
        fill_in(page, verifier=name)
        expect(page.locator("#accuracy option:checked")).to_have_text(said)
    assert fits_a_phone(page)

    with_context = {"prompt_template": "{context} {question}", "from_rows": ["context"]}
    replace(verifier, recipe=recipe.model_copy(update=with_context)).save(folder)
    fill_in(page, context="Here.", accuracy="")
    assert asked().request.post_data_json["inputs"] == {"question": "Why $&?", "context": "Here."}

    doubted = {"accepted": [0], "reason": ["unsure"], "spans": [[{"start": 5, "end": 9, "score": 0.1}]]}
    checked = response.json() | doubted
    page.route("**/predict", lambda route: route.fulfill(json=checked))
    fill_in(page, mode="check", **{"Answer to check": "🙂🙂 é 東京 🙂 ends"})
    asked()
    expect(page.locator("#answers mark")).to_have_text("東京 🙂")
    expect(page.locator("#answers li")).to_contain_text("contextHere.")
    assert fits_a_phone(page)

    page.goto(f"{server.url}/console#library/verifiers/fresh")
    press(page, "Collect with fresh's recipe")
    expect(field_called(page, "recipe_of")).to_have_value("fresh")


def test_tokens_are_coloured_by_their_scores_and_a_probe_names_its_class(page, api, server):
    asked = {"n": 1, "temperature": 0.8, "max_new_tokens": 30, "seed": 3}
    reply = api.post("/predict", json={"inputs": "Hi", "parameters": asked}).json()
    weights, shelf = np.random.default_rng(0).normal(size=(3, 64)) / 4, server.folder / "data/verifiers"
    Verifier.from_linear(weights[0], like=reply, running=True).save(shelf / "live")
    Verifier.from_linear(weights, like=reply, classes=[MARKUP, "b", "c"]).save(shelf / "topic")
    page.reload()

    fill_in(page, Prompt="Hi", verifier="live", **asked)
    with page.expect_response("**/predict") as response:
        press(page, "Ask")
    expect(page.locator("#ask-summary")).to_contain_text("red is low")
    again = api.post("/predict", json=response.value.request.post_data_json).text.splitlines()
    events = [json.loads(line[5:]) for line in again if line.startswith("data:")]
    expected = [(each["token"]["text"], each["token_score"]) for each in events if each["token"]["text"]]
    read = "nodes => nodes.map(node => [node.textContent, Number(node.style.getPropertyValue('--score'))])"
    assert page.locator(".token").evaluate_all(read) == [[text, pytest.approx(p, abs=1e-4)] for text, p in expected]
    colours = page.locator(".token").evaluate_all("nodes => nodes.map(node => getComputedStyle(node).backgroundColor)")
    assert len(set(colours)) > 5
    expect(page.get_by_text("No score")).to_have_count(0)
    assert fits_a_phone(page)

    fill_in(page, verifier="topic", mode="embed")
    with page.expect_response("**/predict") as response:
        press(page, "Ask")
    (shares,) = response.value.json()["score"]
    expect(page.locator(".class b")).to_have_text(f"{max(shares, key=shares.get)} {max(shares.values()):.3f}")


def test_what_was_typed_outlasts_a_reload_and_a_refused_key(page):
    typed = {"Prompt": "Kept?", "n": "2", "verifier": "judge", "system_prompt": "Be brief."}
    fill_in(page, **typed)
    page.reload()
    expect(field_called(page, "system_prompt")).to_have_value("Be brief.")
    with page.expect_navigation():
        page.route("**/predict", lambda route: route.continue_(headers={"Authorization": "Bearer wrong"}))
        press(page, "Ask")
    unlock(page)
    for name, value in typed.items():
        expect(field_called(page, name)).to_have_value(value)
    press(page, "Lock")
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


@pytest.mark.parametrize("width", [1200, 320])
def test_a_double_click_asks_once_and_the_answer_is_in_view(page, width):
    page.set_viewport_size({"width": width, "height": 640})
    sent = []
    page.on("request", lambda request: request.method == "POST" and sent.append(request))
    fill_in(page, Prompt="Hi", n=2, max_new_tokens=20, top_k=5)
    page.get_by_role("button", name="Ask").dblclick(delay=60)
    expect(page.locator("#ask-summary")).to_contain_text("64 values")
    expect(page.locator("#answers li").first).to_be_in_viewport(ratio=0.9)
    assert len(sent) == 1
