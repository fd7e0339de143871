"""A pytest plugin that puts vLLM behind the suite's shared models, and selects the tests that use them."""

import os
from contextlib import ExitStack
from pathlib import Path

import pytest

# fixture: the fixture that gives its model, if that is not the default one
_SHARED = {"smol": None, "smol_server": None, "scripted_settings": "scripted_model"}
_SUITES = ("service", "server", "client", "pipelines")
_OF_OUR_OWN_ENGINE = {  # test: what it asks that vLLM does not give
    "test_a_verifier_scores_each_choice_and_picks_the_best": "a temperature above 2",
    "test_many_forks_in_one_step_draw_what_each_input_draws_alone": "a temperature above 2",
    "test_info_names_the_model_and_the_limits": "the packed runner",
    "test_embed_refuses_to_cut_a_text_unless_asked": "another model",
    "test_schemathesis_finds_no_server_error": "another model",
}

_running = ExitStack()
_urls = {}


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        suite = item.path.relative_to(Path(__file__).parents[1]).parts[0]
        return suite == "vllm" or (suite in _SUITES and not _SHARED.keys().isdisjoint(item.fixturenames))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)
    for item in items:
        if reason := _OF_OUR_OWN_ENGINE.get(item.originalname):
            item.add_marker(pytest.mark.skip(reason=reason))


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef, request):
    if fixturedef.argname not in _SHARED:
        return (yield)
    from tests.support.models import SMOL
    from tests.vllm.servers import run_vllm

    giver = _SHARED[fixturedef.argname]
    model = request.getfixturevalue(giver) if giver else SMOL
    if model not in _urls:
        flags = ("--layers", "all", "--kv-cache-memory-bytes", 2**29)
        _urls[model] = os.environ.get("LASTTOKEN_TEST_SMOL_VLLM") if model == SMOL else None
        _urls[model] = _urls[model] or _running.enter_context(run_vllm(model, *flags)).url
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LASTTOKEN_VLLM_URL", _urls[model])
        value = yield
    if fixturedef.argname == "scripted_settings":
        value.kernels = "auto"  # a choice for our own engine, which vllm_url refuses
    return value


def pytest_unconfigure():
    _running.close()
