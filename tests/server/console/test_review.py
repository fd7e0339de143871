"""From recorded traffic to a certified level and its next version, in the console alone."""

import openai
import pytest

from lasttoken import Client
from tests.server.console.browsing import field_called, fill_in, fits_a_phone, press, visit
from tests.server.test_story import BEFORE, ask, is_right, save_model
from tests.support.admin import AdminClient, wait_for
from tests.support.servers import ADMIN_KEY, serve

expect = pytest.importorskip("playwright.sync_api", reason="The console's tests need the dev extra").expect


@pytest.fixture(scope="module")
def recording(browser, tmp_path_factory):
    flags = ["--dtype", "float32", "--kernels", "torch", "--threads", 1, "--record-plain"]
    with serve("--model", save_model(tmp_path_factory.mktemp("model")), *flags) as server:
        yield server


def run_job(page, **settings):
    fill_in(page, **settings)
    press(page, "Start")
    expect(page.locator("#job-state")).to_have_text("succeeded")


def label(page, key):
    with page.expect_response(lambda response: response.request.method == "POST") as response:
        page.keyboard.press(key)
    now = response.value.json()
    expect(page.locator("#review-view [aria-disabled]")).to_have_count(0)
    return now


def test_traffic_is_trained_on_reviewed_by_keyboard_served_and_promoted(browser, recording):
    client, admin = openai.OpenAI(base_url=f"{recording.url}/v1", api_key="none"), AdminClient(recording)
    ask(client, "plain", BEFORE, 400)
    wait_for(lambda: admin.get("/traffic").json()["answers"] == 400)
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.goto(f"{recording.url}/console")
        page.get_by_label("Admin key").fill(ADMIN_KEY)
        press(page, "Unlock")
        visit(page, "Library")
        press(page, "Collect from the traffic")
        run_job(page, output="pets", n=4, grading="contains", max_new_tokens=4)
        press(page, "Train a verifier on pets")
        run_job(page, num_epochs=1)
        press(page, "Review pets's answers")

        expect(page.locator("#review-item")).to_be_visible()
        polled = []
        page.on("request", lambda request: polled.append(request.url))
        for _ in range(2):
            page.wait_for_event("request", lambda request: request.url.endswith("/history"))
        assert not [url for url in polled if url.endswith("/library/names")]
        first = page.locator("#review-question").inner_text()
        assert fits_a_phone(page)
        label(page, "w")
        assert page.locator("#review-question").inner_text() != first
        now = label(page, "u")
        assert (page.locator("#review-question").inner_text(), now["labelled"]) == (first, 0)
        while now["state"] == "labelling":
            shown = (page.locator(part).inner_text() for part in ("#review-question", "#review-answer"))
            now = label(page, "r" if is_right(*shown) else "w")
        assert now["state"] == "on_offer" and now["labelled"] <= 200

        press(page, "Try pets in the playground")
        expect(field_called(page, "accuracy")).to_have_value("0.8")
        questions = [f"Question {2000 + number} about {topic}" for number in range(20) for topic in ("cats", "dogs")]
        with Client(recording.url) as direct:
            given = direct.answer(questions, "pets", 0.8)
        _, surest = max(
            (c, q) for c, q, answer in zip(given.confidence, questions, given.answer, strict=True) if answer
        )
        fill_in(page, Prompt=surest)
        press(page, "Ask")
        press(page, "It is right")
        wait_for(lambda: admin.get("/traffic").json()["feedback"] == 1)
        ask(client, "answer:pets@0.8", BEFORE, 20)
        visit(page, "Review")
        expect(page.locator("#review-message")).to_contain_text("audits the promise")
        label(page, "r")
        expect(page.locator("#review-facts")).to_contain_text("audit: 1 of 1 right")
        expect(page.locator("#review-charts figcaption")).to_contain_text("accuracy 100%")
        expect(page.locator("#review-charts figcaption")).to_contain_text("bound")
        assert fits_a_phone(page)

        admin.ended(admin.submit("train-verifier", store="pets", name="pets", num_epochs=1, seed=1))
        page.goto(f"{recording.url}/console#library/verifiers/pets")
        for version in (2, 1):
            press(page, f"Promote version {version}")
            page.get_by_role("dialog").get_by_role("button", name="Promote").press("Enter")
            expect(page.locator("#entry-versions li:has(.succeeded)")).to_contain_text(f"Version {version}")
        assert fits_a_phone(page) and faults == []
