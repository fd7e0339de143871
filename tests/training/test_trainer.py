import json
import math
import subprocess
import sys

import pytest
import torch

from lasttoken.core.errors import InvalidInput, NonFiniteOutput
from lasttoken.pipelines.context import Context, Watcher
from lasttoken.pipelines.training_status import status_callback
from lasttoken.training import checkpoints
from lasttoken.training.config import TrainerConfig
from lasttoken.training.guardrails import alerts, tally
from lasttoken.training.trainer import Trainer, rate_factor
from tests.training.toy import Toy, rows, trainer


def weights_after(**settings):
    running = trainer(**settings)
    running.train()
    return torch.nn.utils.parameters_to_vector(running.model.parameters())


class Pessimist(Toy):
    def __init__(self):
        super().__init__()
        torch.nn.init.constant_(self.head[-1].bias, -20)


def test_settings_load_without_torch():
    code = "import sys, lasttoken.training.config, lasttoken.pipelines.kinds; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_it_learns_and_reports_each_step():
    calls = []
    running = trainer(callbacks=[lambda *call: calls.append(call)])
    before = running.evaluate()
    history = running.train()

    assert calls == [(running, losses, step) for step, losses in enumerate(history, 1)]
    assert len(history) == 5 * 96 // 16
    assert history[0]["total"] == pytest.approx(history[0]["l_binary"] + 0.3 * history[0]["l_brier"])
    assert running.evaluate()["total"] < 0.6 * before["total"]
    assert running.alerts == []


def test_a_list_of_dicts_trains_like_columns():
    items = [row | {"group": f"question {row['group']:03}"} for row in rows()]
    assert torch.equal(weights_after(train=items), weights_after())


def test_the_rate_warms_up_then_falls_to_a_tenth_and_stays_there():
    rates = []
    trainer(
        callbacks=[lambda running, *_: rates.append(running.optimizer.param_groups[0]["lr"])], batch_size=14
    ).train()

    assert rates[:3] == pytest.approx([0.02 / 3, 0.04 / 3, 0.02])
    assert rates[2:] == sorted(set(rates[2:]), reverse=True)
    assert rates[-1] == pytest.approx(0.002)
    assert [rate_factor(step, 10, 100) for step in (55, 100, 190)] == pytest.approx([0.55, 0.1, 0.1])


def test_gradients_are_clipped():
    norms = []

    def measure(running, *_):
        norms.append(torch.nn.utils.get_total_norm([parameter.grad for parameter in running.model.parameters()]))

    trainer(callbacks=[measure], max_grad_norm=0.01).train()
    assert max(norms) == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize("change", [{"use_curriculum": False}, {"use_pd": False}, {"seed": 1}, {"fp16": True}])
def test_each_switch_changes_the_run(change):
    assert not torch.equal(weights_after(**change), weights_after())


def test_mixed_precision_lasts_only_while_training():
    model, dtypes = Toy(), []
    model.head.register_forward_hook(lambda _, inputs, output: dtypes.append(output.dtype))
    trainer(model, fp16=True).train()
    assert set(dtypes) == {torch.bfloat16}
    model(rows()[:4])
    assert dtypes[-1] == torch.float32


def test_evaluation_leaves_training_and_its_losses_alone():
    assert trainer(eval_every_n_steps=1).train() == trainer(eval_every_n_steps=1000).train()


def test_the_best_checkpoint_is_chosen_on_fixed_weights(tmp_path):
    running = trainer(output_dir=tmp_path, learning_rate=0.5, pd_config={"every_n_steps": 1})
    running.train()
    best = min(running.evaluations, key=lambda losses: losses["l_binary"] + 0.3 * losses["l_brier"])
    running.restore_best()

    assert best["step"] < running.total_steps
    assert running.evaluate()["total"] == best["total"] == best["l_binary"] + 0.3 * best["l_brier"]
    assert json.loads((tmp_path / "checkpoint_best/eval_loss.json").read_text()) == best
    moved = json.loads((tmp_path / "checkpoint_final/pd_state.json").read_text())["weights"]
    assert moved == pytest.approx({"l_binary": 0.975**30, "l_brier": 3})
    names = {"checkpoint_best", "checkpoint_final", *(f"checkpoint_step_{step}" for step in (7, 14, 21, 28))}
    assert {path.name for path in tmp_path.iterdir()} == names


def test_alerts_reach_the_jobs_status_in_the_epoch_that_raises_them():
    class Recorder(Watcher):
        def status(self, values):
            statuses.append(json.loads(json.dumps(values)))

    statuses = []
    callback = status_callback(Context(watcher=Recorder()))
    history = trainer(Pessimist(), [callback], num_epochs=2, learning_rate=1e-4, log_every_n_steps=4).train()

    assert [(status["step"], len(status["alerts"])) for status in statuses] == [(1, 0), (4, 0), (6, 3), (8, 3), (12, 6)]
    assert all(status["losses"] == history[status["step"] - 1] for status in statuses)
    for alert, words in zip(statuses[2]["alerts"], ["total loss", "collapsed", "calibration"], strict=True):
        assert alert.startswith("epoch 1: ") and words in alert


def test_calibration_error_weighs_each_bin_by_its_size():
    assert alerts(1, tally([0.25] * 4 + [1.0], [1, 0, 0, 0, 0])) == []
    assert alerts(1, tally([0.25] * 4 + [1.0] * 2, [1, 0, 0, 0, 0, 0])) == [
        "calibration score (1 - ECE) 0.67 is under 0.7"
    ]


@pytest.mark.parametrize("where", ["loss", "gradient", "validation"])
def test_a_non_finite_value_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path, where):
    def spoil(running, losses, step):
        if step == 11 and where == "gradient":
            running.model.head[0].bias.register_hook(lambda gradient: gradient * math.nan)
        elif step == 11:
            running.model.head.register_forward_hook(
                lambda head, _, output: output * math.nan if head.training == (where == "loss") else output
            )

    with pytest.raises(NonFiniteOutput, match=r"is nan .*step 12"):
        trainer(callbacks=[spoil], output_dir=tmp_path).train()

    assert checkpoints.manifest(tmp_path / "checkpoint_best")["step"] == 8
    assert all(tensor.isfinite().all() for tensor in checkpoints.read_weights(tmp_path / "checkpoint_best").values())
    assert not (tmp_path / "checkpoint_final").exists()


def test_a_failed_save_stops_the_run_and_the_last_good_checkpoint_stays(tmp_path):
    def block(running, losses, step):
        if step == 5:
            (tmp_path / ".checkpoint_best.tmp").write_text("a file where the next save needs a folder")

    with pytest.raises(OSError):
        trainer(callbacks=[block], output_dir=tmp_path).train()
    assert checkpoints.manifest(tmp_path / "checkpoint_best")["step"] == 4


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"pd_config": {"thresholds": {"l_binry": 1}}}, "no loss is named l_binry"),
        ({"device": "cuda:99"}, "this machine has no cuda:99"),
    ],
)
def test_settings_that_cannot_work_are_refused(settings, cause):
    with pytest.raises(InvalidInput, match=cause):
        trainer(**settings).train()


def test_an_empty_validation_set_is_refused():
    with pytest.raises(InvalidInput, match="validation set is empty"):
        Trainer(Toy(), rows(), [], TrainerConfig())
