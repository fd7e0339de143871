"""A fault stays with the requests that met it."""

import threading
import time
from queue import SimpleQueue

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

from lasttoken.api.request import Parameters, PredictRequest
from lasttoken.core.errors import Cancelled, LoadFailed, NonFiniteOutput, Overloaded, StepFailed, Unavailable
from lasttoken.engine.local import engine
from lasttoken.engine.local.build import EngineOptions, build_engine
from lasttoken.engine.local.kernels.torch.attention import TorchStore
from lasttoken.engine.local.runners.forward import Forward
from lasttoken.engine.local.runners.packed import PackedRunner
from lasttoken.engine.local.runners.stock import StockRunner
from lasttoken.engine.local.scheduling.scheduler import Scheduler
from lasttoken.engine.protocol import Failure, Prompt, Request
from lasttoken.engine.sampling import Sampling
from lasttoken.model.loading import Checkpoint, ModelSource
from tests.support.admin import wait_for
from tests.support.models import VOCABULARY, save_tiny
from tests.support.services import ask, assert_exact_states, assert_greedy, service_on
from tests.support.stock import TOLERANCE, Stock, difference

POISON = 77
PROMPT = list(range(100, 140))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """One of its tokens embeds as NaN."""
    folder = tmp_path_factory.mktemp("poisoned")
    return save_tiny(folder, "qwen3", edit=lambda model: model.model.embed_tokens.weight[POISON].fill_(torch.nan))


def request(prompt, **parameters):
    return PredictRequest(inputs=[prompt], parameters=Parameters(return_token_ids=True, **parameters))


def hold(service):
    """Stops the engine inside a callback, until the returned event is set."""
    held, release = threading.Event(), threading.Event()

    def stop_here():
        if threading.current_thread() is not threading.main_thread():  # which hears of its own cancelling
            held.set()
            release.wait()

    call = service.submit(request(PROMPT, max_new_tokens=200), on_progress=stop_here)
    held.wait()
    return call, release


@pytest.mark.parametrize("settings", [{}, {"kernels": "torch"}, {"runner": "stock"}], ids=str)
def test_a_non_finite_state_is_an_error_for_its_own_request_alone(model, settings):
    with service_on(model, **settings) as service:
        first, release = hold(service)
        bad = [service.submit(request([*PROMPT[:30], POISON, 9, 9], mode=mode)) for mode in ("embed", "generate")]
        good = service.submit(request([50] * 30, max_new_tokens=5))
        first.cancel()
        release.set()
        for call in bad:
            with pytest.raises(NonFiniteOutput, match="non-finite"):
                call.reply()
        assert_exact_states(good.reply(), Stock.of(model))
        # These land in blocks that still hold NaN.
        later = ask(service, [[10 + row] * (3 + 5 * row) for row in range(8)] + [PROMPT[:31]], max_new_tokens=2)
        assert_exact_states(later, Stock.of(model))


def test_a_failed_step_fails_its_requests_and_leaves_nothing_half_written(model, monkeypatch):
    with service_on(model, kernels="torch", max_batch_rows=1) as service:
        run, calls = PackedRunner.run, []

        def fail_once(runner, step):
            calls.append(step)
            if len(calls) == 1:
                raise RuntimeError("device lost")
            return run(runner, step)

        monkeypatch.setattr(PackedRunner, "run", fail_once)
        failed, waiting = (service.submit(request(PROMPT, max_new_tokens=3)) for _ in range(2))
        with pytest.raises(StepFailed, match="device lost"):
            failed.reply()
        assert_exact_states(waiting.reply(), Stock.of(model))


@pytest.mark.parametrize("name", ["qwen3", "hybrid"])
@pytest.mark.parametrize(("runner", "kind"), [("packed", PackedRunner), ("stock", StockRunner)])
def test_a_fault_in_a_shared_step_fails_only_the_request_that_causes_it(name, runner, kind, tmp_path, monkeypatch):
    path, sizes = save_tiny(tmp_path, name), []
    with service_on(path, kernels="torch", runner=runner, max_batch_tokens=64) as service:
        run = kind.run

        def fails_late(runner, step):
            sizes.append(len(step.chunks))
            output = run(runner, step)  # the stores are written by then
            if any(POISON in chunk.sequence.prompt and len(chunk.sequence.output) == 2 for chunk in step.chunks):
                raise IndexError("out of range")
            return output

        monkeypatch.setattr(kind, "run", fails_late)
        first, release = hold(service)
        greedy = {"max_new_tokens": 12, "ignore_eos": True}
        good = [service.submit(request([*PROMPT, token], **greedy)) for token in (10, 11)]
        good.append(service.submit(request(PROMPT, n=3, temperature=1, seed=0, **greedy)))
        bad = service.submit(request([*PROMPT, POISON], **greedy))
        first.cancel()
        release.set()
        with pytest.raises(StepFailed, match="out of range"):
            bad.reply()
        for call in good:
            assert set(call.reply()["n_tokens"]) == {12}
            assert_exact_states(call.reply(), Stock.of(path))
        assert_greedy(good[0].reply(), Stock.of(path))
        assert max(sizes[-8:]) > 3, "they share steps again"
        service.check_health()


def test_a_model_that_fails_on_everything_stops_the_engine(model, monkeypatch):
    with service_on(model, kernels="torch") as service:
        monkeypatch.setattr(PackedRunner, "run", lambda *_: 1 / 0)
        with pytest.raises(StepFailed):
            ask(service, [PROMPT])
        with pytest.raises(Unavailable, match="division by zero"):
            for _ in range(500):
                service.check_health()
                time.sleep(0.01)


def test_a_hung_step_fails_the_health_check_until_it_ends(model, monkeypatch):
    with service_on(model, kernels="torch") as service:
        call, release = hold(service)
        service.check_health()
        with monkeypatch.context() as patch, pytest.raises(Unavailable, match="in one step"):
            patch.setattr(engine, "_STALL_SECONDS", -1000)
            service.check_health()
        call.cancel()
        release.set()
        assert_exact_states(ask(service, [PROMPT], max_new_tokens=1), Stock.of(model))


@pytest.mark.parametrize("tokens", [0, 200], ids=["at its end", "midway"])
def test_a_listener_that_raises_ends_its_request(model, tokens):
    heard = SimpleQueue()

    def listener(events):
        heard.put(events[-1])
        raise KeyError("no such row")

    local = build_engine(
        Checkpoint(ModelSource(model, dtype="float32", device="cpu")).load, EngineOptions(kernels="torch")
    )
    local.submit(Request((Prompt(tuple(PROMPT), Sampling(max_new_tokens=tokens)),)), listener)
    first, last = heard.get(timeout=60), heard.get(timeout=60)
    assert not isinstance(first, Failure) and "no such row" in str(last.error)
    stats = local.stats()
    assert (stats.steps, stats.open_requests, stats.running, stats.kv_used_tokens) == (1, 0, 0, 0)
    local.check_health()
    local.close()


@pytest.mark.parametrize(("runner", "kind"), [("packed", PackedRunner), ("stock", StockRunner)])
def test_a_step_out_of_memory_is_retried_smaller(model, monkeypatch, runner, kind):
    with service_on(model, kernels="torch", runner=runner) as service:
        run = kind.run

        def small_device(runner, step):
            if step.tokens > 50:
                torch.empty(2**60, dtype=torch.uint8)  # what a CPU really raises
            return run(runner, step)

        monkeypatch.setattr(kind, "run", small_device)
        assert_exact_states(ask(service, [[row, *PROMPT] for row in range(10, 16)], max_new_tokens=3), Stock.of(model))


def count_forwards(monkeypatch):
    forwards, call = [], Forward.__call__

    def counted(*arguments, **inputs):
        forwards.append(len(inputs["input_ids"]))
        return call(*arguments, **inputs)

    monkeypatch.setattr(Forward, "__call__", counted)
    return forwards


def test_the_batch_grows_back_after_running_out_of_memory_once(model, monkeypatch):
    with service_on(model, runner="stock") as service:
        run, forwards = StockRunner.run, count_forwards(monkeypatch)

        def full_once(runner, step):
            if len(forwards) == 3 and service.stats().preemptions == 0:
                raise torch.OutOfMemoryError("full")
            return run(runner, step)

        monkeypatch.setattr(StockRunner, "run", full_once)
        reply = ask(service, [[10 + row, 20, 30] for row in range(32)], max_new_tokens=60)
        assert service.stats().preemptions
        assert len(forwards) < 2 * 60
        assert_exact_states(reply, Stock.of(model))


def test_separate_callers_share_the_stock_runners_forwards(model, monkeypatch):
    with service_on(model, runner="stock") as service:
        forwards, calls = count_forwards(monkeypatch), []

        def arrive():  # one more after each step
            if len(calls) < 24:
                calls.append(service.submit(request(PROMPT[: 5 + len(calls)], max_new_tokens=40)))

        service.submit(request(PROMPT, max_new_tokens=40), on_progress=arrive).reply()
        for call in calls:
            assert_exact_states(call.reply(), Stock.of(model))
        assert sum(forwards) / len(forwards) > 8


def test_a_long_prompt_is_scored_in_slices_on_the_stock_runner(tmp_path, monkeypatch):
    path, heights = save_tiny(tmp_path, "gemma2"), []  # it caps what its head gives
    monkeypatch.setattr("lasttoken.engine.local.runners.forward._LOGIT_ROWS", 16)

    def note(module, inputs, output):
        heights.append(getattr(output, "shape", ())[-2:])

    with service_on(path, runner="stock") as service, register_module_forward_hook(note):
        reply = ask(service, [PROMPT], mode="embed", logprobs=True)
    assert max(shape[0] for shape in heights if shape[1:] == (VOCABULARY,)) == 16
    assert difference(reply["logprobs"][0], Stock.of(path).logprobs(PROMPT)) <= TOLERANCE


@pytest.mark.parametrize(
    ("kind", "source"), [(torch.AcceleratorError, "CUDA error"), (RuntimeError, "Triton Error [CUDA]")]
)
def test_a_lost_device_stops_the_engine_and_fails_its_health(model, monkeypatch, kind, source):
    def lost(*_):
        raise kind(f"{source}: an illegal memory access was encountered")

    with service_on(model, kernels="torch") as service:
        monkeypatch.setattr(PackedRunner, "run", lost)
        for attempt in (lambda: ask(service, [PROMPT]), service.check_health):
            with pytest.raises(Unavailable, match="illegal memory access"):
                attempt()


def test_a_caller_that_leaves_frees_its_memory_at_the_next_step(model):
    with service_on(model) as service:
        call, release = hold(service)
        call.cancel()
        release.set()
        with pytest.raises(Cancelled):
            call.reply()
        wait_for(lambda: not service.stats().running, 60)  # the call ends before the engine has heard
        assert (service.stats().steps, service.stats().kv_used_tokens) == (1, 0)


def test_a_full_queue_refuses_at_once(model):
    with service_on(model, max_queue=1) as service:
        _, release = hold(service)
        with pytest.raises(Overloaded, match="limit of 1"):
            service.submit(request(PROMPT))
        release.set()


def test_if_the_engine_thread_dies_no_one_waits_for_ever(model, monkeypatch):
    with service_on(model) as service:
        running, release = hold(service)
        queued = service.submit(request(PROMPT))
        monkeypatch.setattr(Scheduler, "schedule", lambda _: 1 / 0)
        release.set()
        for wait in (running.reply, queued.reply, lambda: ask(service, "Hello")):
            with pytest.raises(Unavailable):
                wait()
        with pytest.raises(Unavailable):
            service.check_health()


def test_a_runner_that_fails_the_parity_check_is_never_used(tmp_path, monkeypatch, caplog):
    attend = TorchStore.attend
    monkeypatch.setattr(TorchStore, "attend", lambda *arguments: attend(*arguments) + 0.01)
    path = save_tiny(tmp_path, "gemma2")
    with service_on(path) as service:
        assert service.info()["runner"] == "stock"
        assert "parity" in service.info()["runner_reason"]
        assert "parity" in caplog.text
        assert_exact_states(ask(service, [PROMPT], max_new_tokens=3), Stock.of(path))
    with pytest.raises(LoadFailed, match="parity"):
        service_on(path, runner="packed")
