import os
import shutil

import httpx
import pytest

from tests.server.console.browsing import API_KEY, MARKUP, unlock
from tests.support.admin import AdminClient
from tests.support.random_verifier import write_verifier
from tests.support.servers import serve

PATIENCE_MS = int(os.getenv("LASTTOKEN_TEST_PATIENCE_MS", 90_000))
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="package")
def browser():
    playwright = pytest.importorskip("playwright.sync_api", reason="The console's tests need the dev extra")
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        end = pytest.fail if os.getenv("CI") else pytest.skip
        end("The console's tests need chromium on PATH, as from `apt-get install chromium`")
    playwright.expect.set_options(timeout=PATIENCE_MS)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=chromium, args=QUIET)


@pytest.fixture(scope="package")
def server(browser, tmp_path_factory):
    """A random model that often writes markup, with both keys set and a verifier called judge."""
    from tests.support.models import byte_tokenizer, save_tiny

    tokenizer = byte_tokenizer()
    tokenizer.add_tokens([f"{MARKUP}{number}" for number in range(30)])
    shape = {"vocab_size": len(tokenizer), "num_hidden_layers": 1, "max_position_embeddings": 16384}

    def never_end_when_greedy(model):
        model.lm_head.weight[tokenizer.eos_token_id] = 0

    model = save_tiny(tmp_path_factory.mktemp("model"), "llama", tokenizer, never_end_when_greedy, **shape)
    env = {"LASTTOKEN_API_KEY": API_KEY, "LASTTOKEN_KERNELS": "torch"}
    with serve("--model", model, "--dtype", "float32", env=env) as server:
        yield server


@pytest.fixture(scope="package")
def api(server):
    headers = {"Authorization": f"Bearer {API_KEY}"}
    with httpx.Client(base_url=server.url, headers=headers, timeout=120) as client:
        reply = client.post("/predict", json={"inputs": "Hi", "parameters": {"max_new_tokens": 2}}).json()
        write_verifier(server.folder / "data/verifiers/judge", reply)
        yield client


@pytest.fixture(scope="package")
def admin(server):
    with AdminClient(server) as client:
        yield client


@pytest.fixture
def locked(browser, server, api):
    """The page before any key. Afterwards, it must have kept to its server and shown no key and no markup."""
    with browser.new_context(permissions=["clipboard-read"]) as context:
        page, urls, faults = context.new_page(), [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda line: "Content Security Policy" in line.text and faults.append(line.text))
        page.faults = faults
        page.goto(f"{server.url}/console")
        yield page
        assert faults == []
        assert [url for url in urls if not url.startswith((server.url, "data:", "blob:"))] == []
        assert [url for url in [*urls, page.url] if "key-for-tests" in url] == []
        assert page.locator("main img").count() == 0


@pytest.fixture
def page(locked):
    unlock(locked)
    return locked
