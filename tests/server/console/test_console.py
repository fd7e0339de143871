"""The console in Chromium, against one real server."""

import ast
import json
import re
import signal
import subprocess
import zipfile

import httpx
import numpy as np
import pytest

from lasttoken.pipelines.kinds import KINDS
from tests.server.console.browsing import (
    API_KEY,
    MARKUP,
    field_called,
    fill_in,
    fits_a_phone,
    follow,
    press,
    upload,
    visit,
)
from tests.support.admin import wait_for
from tests.support.stores import planted, write_store

expect = pytest.importorskip("playwright.sync_api", reason="The console's tests need the dev extra").expect

AWKWARD = f'It\'s "$HOME" `true` $(true) !! \\n \\\n\ttrue 東京 🙂 \x7f \u202e {MARKUP}'


def test_only_the_consoles_own_files_are_served_and_under_a_strict_policy(server):
    reply = httpx.get(f"{server.url}/console/", follow_redirects=True)
    policy = reply.headers["content-security-policy"]
    assert "default-src 'none'" in policy and "require-trusted-types-for" in policy and "unsafe" not in policy
    for name in ("__init__.py", "..%2F__init__.py", "%2E%2E", "missing.js"):
        assert httpx.get(f"{server.url}/console/{name}").status_code == 404


@pytest.mark.parametrize("key", ["wrong ключ", API_KEY])
def test_nothing_opens_without_the_admin_key(locked, key):
    locked.evaluate("location.hash = 'jobs'")
    locked.get_by_label("Admin key").fill(key)
    press(locked, "Unlock")
    expect(locked.get_by_role("alert")).to_have_text("That is not this server's admin key.")
    assert locked.locator("section:visible, nav:visible").count() == 0
    assert locked.evaluate("sessionStorage.length") == 0
    assert fits_a_phone(locked)


def test_the_keys_last_for_the_tab_until_it_is_locked(page):
    page.reload()
    expect(field_called(page, "Prompt")).to_be_visible()
    assert page.evaluate("localStorage.length") == 0 and page.context.cookies() == []
    press(page, "Lock")
    expect(page.get_by_label("Admin key")).to_be_visible()
    assert page.evaluate("sessionStorage.length") == 0


def test_each_answer_shows_the_servers_text_flag_norm_and_score(page, api):
    parameters = {"n": 12, "temperature": 2, "max_new_tokens": 150, "verifier": "judge", "seed": 2**64 - 1}
    reply = api.post("/predict", json={"inputs": AWKWARD, "parameters": parameters}).json()
    assert set(reply["hit_cap"]) == {0, 1} and MARKUP in "".join(reply["generated"])

    fill_in(page, Prompt=AWKWARD, **parameters)
    field_called(page, "Prompt").press("Control+Enter")
    expect(page.locator("#ask-summary")).to_contain_text("64 values")
    assert page.locator(".answer").all_text_contents() == reply["generated"]
    flags = page.locator(".badge:not(.best)").all_text_contents()
    assert flags == ["cut off" if capped else "complete" for capped in reply["hit_cap"]]
    norms = list(map(float, page.locator(".norm b").all_text_contents()))
    assert norms == pytest.approx(np.linalg.norm(reply["hidden"], axis=1), abs=0.006)
    scores = list(map(float, page.locator(".score b").all_text_contents()))
    assert scores == pytest.approx([score for score in reply["score"] if score is not None], abs=0.0006)
    expect(page.get_by_text("No score: it was cut off")).to_have_count(sum(reply["hit_cap"]))
    expect(page.locator("li:has(.badge.best) h2")).to_have_text(f"Answer {reply['best'][0] + 1}")
    assert fits_a_phone(page)


def test_answers_stream_and_show_in_the_status_until_they_are_stopped(page, api):
    fill_in(page, Prompt="Go on", n=3, temperature=0, max_new_tokens=16000)
    press(page, "Ask")
    expect(page.locator(".answer:not(:empty)")).to_have_count(3)

    visit(page, "Status")
    expect(page.locator(".gauge", has_text="Running").locator("b")).to_have_text("3")
    expect(page.locator(".gauge", has_text="Generated").locator("b")).to_have_text(re.compile("^[1-9]"))
    info = api.get("/info").json()
    expect(page.locator("#model")).to_contain_text(f"model{info['model']}")
    expect(page.locator("#model")).to_contain_text(f"runner{info['runner']}")
    assert fits_a_phone(page)

    visit(page, "Playground")
    press(page, "Stop")
    expect(page.locator("#answers .badge")).to_have_text(["unfinished"] * 3)
    wait_for(lambda: "lasttoken_running 0.0" in api.get("/metrics").text)


def test_a_refused_setting_is_named_and_gets_the_focus(page):
    fill_in(page, Prompt="Hi", top_p="0,9")
    page.get_by_text("More settings").first.click()
    press(page, "Ask")
    expect(page.get_by_role("alert")).to_contain_text("parameters.top_p: Input should be a valid number")
    expect(field_called(page, "top_p")).to_be_focused()


def test_on_a_phone_a_refusal_is_beside_its_field_and_in_view(page):
    page.set_viewport_size({"width": 320, "height": 640})
    visit(page, "Jobs")
    fill_in(page, input_file="missing.csv", output="out", top_p="0.5")
    press(page, "Start")
    expect(page.locator("#settings .field:has(:focus) .error")).to_contain_text("missing.csv does not exist")
    expect(page.locator("#settings .field:has(:focus) .error")).to_be_in_viewport(ratio=1)


def test_copied_code_runs_and_sends_the_same_request(page, api, monkeypatch, capsys):
    parameters = {"n": 2, "temperature": 0.8, "max_new_tokens": 20, "seed": 7, "stop": ["\n", "it's"], "chat": False}
    reply = api.post("/predict", json={"inputs": AWKWARD, "parameters": parameters}).json()
    fill_in(page, Prompt=AWKWARD, verifier="judge", **{name: json.dumps(value) for name, value in parameters.items()})
    monkeypatch.setenv("LASTTOKEN_API_KEY", API_KEY)

    def copied(language):
        press(page, f"Copy as {language}")
        code = page.evaluate("navigator.clipboard.readText()")
        assert API_KEY not in code and code.replace("\n", "").isprintable()
        return code

    by_curl = json.loads(subprocess.run(["sh", "-c", copied("curl")], capture_output=True, check=True).stdout)
    code, names = copied("Python"), {}
    exec(code, names)
    names["client"].close()
    assert capsys.readouterr().out.endswith(f"{names['result'].score}\n") and len(names["result"].score) == 2
    assert by_curl["generated"] == names["result"].generated == reply["generated"]
    for hidden in (by_curl["hidden"], names["result"].hidden):
        np.testing.assert_allclose(hidden, reply["hidden"], atol=1e-4)
    assert fits_a_phone(page)


def test_every_kind_has_a_field_for_each_setting_and_sends_it_in_its_type(page):
    visit(page, "Jobs")
    for name, kind in KINDS.items():
        fill_in(page, Kind=name)
        assert set(page.locator("#settings :is(label, legend)").all_text_contents()) >= set(kind.settings.model_fields)

    def sent(**fields):
        fill_in(page, **fields)
        with page.expect_request(lambda request: request.method == "POST") as posted:
            press(page, "Start")
        expect(page.get_by_role("alert")).to_contain_text("missing does not exist")
        return posted.value.post_data_json

    texts = {"input_file": "missing", "output": "007", "grading": "exact", "prompt_template": '"{question}"\n'}
    typed = {"layers": "1, -2", "stop": "a,b\nc", "columns": '{"question": "q"}', "chat": "false", "top_p": " .5"}
    read = {"layers": [1, -2], "stop": ["a,b", "c"], "columns": {"question": "q"}, "chat": False, "top_p": 0.5}
    assert sent(Kind="collect", **texts, **typed) == texts | read
    expect(field_called(page, "input_file")).to_be_focused()
    nested = {"store": ["missing"], "name": "v", "learning_rate": 3e-4, "pd_config": {"max_weight": 2}}
    assert sent(Kind="train-verifier", store="missing", name="v", learning_rate="3e-4", max_weight=2) == nested
    assert fits_a_phone(page)


@pytest.mark.slow
def test_a_job_fails_on_an_upload_and_resumes_once_that_is_mended(page, admin, server):
    name = f"{MARKUP} #1 100% é.jsonl"
    visit(page, "Jobs")
    fill_in(page, Folder="texts/")
    upload(page, name, '{"text": "One."}\n{"text": broken\n')
    expect(page.locator("#uploaded")).to_contain_text(f"Stored texts/{name}")
    fill_in(page, Kind="tokenize", input_file=f"texts/{name}", format="packed", bos_token='""')
    press(page, "Start")
    expect(page.locator("#job-state")).to_have_text("failed")
    for place in ("#job-error", "#log", "#job-details"):
        expect(page.locator(place)).to_contain_text(name)
    assert page.locator("main img").count() == 0

    visit(page, "Jobs")
    upload(page, name, '{"text": "One."}\n{"text": "Two."}\n')
    expect(page.get_by_role("alert")).to_contain_text("exists already: tick")
    page.get_by_label("Replace existing files").press("Space")
    press(page, "Upload")
    expect(page.locator("#uploaded li")).to_have_count(2)
    page.get_by_role("link", name="tokenize").press("Enter")
    press(page, "Resume")
    expect(page.locator("#job-state")).to_have_text("succeeded")

    job = admin.job(page.url.rpartition("/")[2])
    assert job["settings"]["bos_token"] == ""
    expect(page.locator("#report")).to_contain_text("documents2")
    with page.expect_download() as download:
        press(page, "Download outputs")
    with zipfile.ZipFile(download.value.path()) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    assert files == {name: (server.folder / "data" / name).read_bytes() for name in job["outputs"]}
    assert fits_a_phone(page)


@pytest.mark.slow
def test_a_training_job_is_cancelled_and_resumed_and_shows_its_losses_and_report(page, admin, server):
    write_store(server.folder / "data/store", *planted(groups=100))
    visit(page, "Jobs")
    fill_in(page, Kind="train-verifier", store="store", name="demo", num_epochs=8, batch_size=16)
    for button in ("Start", "Cancel"):
        press(page, button)
    expect(page.locator("#job-state")).to_have_text("cancelled")
    press(page, "Resume")
    expect(page.locator("#job-state")).to_have_text("succeeded")

    job_page = page.url
    page.reload()
    status = admin.job(page.url.rpartition("/")[2])["status"]
    curve = status["curves"]["train"]
    assert 50 <= len(curve) <= 100 < curve[-1]["step"] == status["step"]
    expect(page.locator("#losses-title")).to_contain_text(f"the last network trained: {status['network']}")
    expect(page.locator("#charts")).to_be_hidden()
    expect(page.locator("#report")).to_be_hidden()
    expect(page.locator("#job-next")).to_contain_text("Next: ")
    expect(page.locator("figure")).to_have_count(len(status["losses"]))
    points = page.locator("figure .train polyline").first.get_attribute("points")
    heights = [-ast.literal_eval(point)[1] for point in points.split()]
    assert np.corrcoef(heights, [point["total"] for point in curve])[0, 1] == pytest.approx(1)

    press(page, "Open report")
    report = page.frame_locator("iframe")
    expect(report.locator("h1")).to_have_text("Verifier demo")
    expect(report.locator("h1 + p")).to_have_text(admin.job(job_page.rpartition("/")[2])["report"]["verdict"])
    expect(report.locator("body")).to_contain_text("<b>{question}</b>")
    expect(report.locator("table").first).to_have_css("border-collapse", "collapse")
    expect(report.locator("img").first).not_to_have_js_property("naturalWidth", 0)
    assert fits_a_phone(page)
    assert page.faults == []

    press(page, "Try demo in the playground")
    expect(page.locator("#playground-view")).to_be_visible()
    page.goto(job_page)
    tampered = '<h1>Tampered</h1><img src="/health" onerror="parent.hit = 1"><script>parent.hit = 1</script>'
    (server.folder / "data/verifiers/demo/report.html").write_text(tampered)
    visit(page, "Library")
    with page.expect_console_message(lambda line: "Content Security Policy" in line.text and "/health" in line.text):
        follow(page, "demo")
    expect(report.locator("h1")).to_have_text("Tampered")
    assert page.evaluate("window.hit") is None
    page.faults.clear()


def test_an_outage_is_one_plain_notice_until_it_is_over(page):
    fill_in(page, Prompt="Hi")
    page.context.set_offline(True)
    press(page, "Ask")
    expect(page.get_by_role("alert")).to_have_text(["The server cannot be reached."])
    page.route("**/health", lambda route: route.fulfill(status=503, json={"error": "The model is still loading"}))
    page.context.set_offline(False)
    visit(page, "Status")
    expect(page.get_by_role("alert")).to_have_text(["The model is still loading"])
    page.unroute("**/health")
    expect(page.locator(".gauge").first).to_be_visible()
    visit(page, "Playground")
    expect(page.get_by_role("alert")).to_have_count(0)


def test_a_hung_server_brings_a_notice(page, server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        expect(page.locator("#outage")).to_have_text("The server does not answer.")
    finally:
        server.process.send_signal(signal.SIGCONT)
    expect(page.locator("#outage")).to_be_hidden()


def test_the_status_follows_a_server_whose_settings_have_changed(page, api):
    visit(page, "Status")
    expect(page.locator("#model")).to_contain_text("dtypefloat32")
    page.route("**/info", lambda route: route.fulfill(json=api.get("/info").json() | {"dtype": "bfloat16"}))
    expect(page.locator("#model")).to_contain_text("dtypebfloat16")
