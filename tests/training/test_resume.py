import json
import os
import signal
import socket
import subprocess
import sys

import pytest
import torch

from lasttoken.core.errors import Conflict, InvalidInput
from tests.training import toy
from tests.training.toy import rows, trainer


class Interrupted(Exception):
    pass


def interrupted(at, **settings):
    def stop(running, losses, step):
        if step == at:
            raise Interrupted

    with pytest.raises(Interrupted):
        trainer(callbacks=[stop], **settings).train()


def same(one, other):
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize("at", [3, 7, 12, 17, 30])
def test_a_resumed_run_matches_an_unbroken_one_in_everything(tmp_path, at):
    whole = trainer(learning_rate=0.5)
    interrupted(at, output_dir=tmp_path, learning_rate=0.5)
    resumed = trainer(output_dir=tmp_path, learning_rate=0.5)

    assert resumed.train() == whole.train()
    assert (resumed.evaluations, resumed.alerts) == (whole.evaluations, whole.alerts)
    assert same(resumed.model.state_dict(), whole.model.state_dict())
    resumed.restore_best()
    whole.restore_best()
    assert same(resumed.model.state_dict(), whole.model.state_dict())


@pytest.mark.slow
def test_a_killed_and_resumed_run_ends_with_the_same_weights(tmp_path):
    assert subprocess.run([sys.executable, toy.__file__, f"{tmp_path}@15"]).returncode == -signal.SIGKILL
    toy.main(tmp_path)
    whole = trainer()
    whole.train()

    ending = torch.load(tmp_path / "ending0.pt")
    assert ending["steps"] == list(range(15, 31))
    assert same(ending["weights"], whole.model.state_dict())


@pytest.mark.slow
def test_two_processes_under_accelerate_launch_train_and_resume(tmp_path):
    def launch(*runs):
        with socket.create_server(("127.0.0.1", 0)) as free:
            port = free.getsockname()[1]
        flags = f"--multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
        command = [sys.executable, "-m", "accelerate.commands.launch", *flags.split(), toy.__file__, *map(str, runs)]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)

    killed = launch(tmp_path / "whole", f"{tmp_path / 'broken'}@10")
    assert "SIGKILL" in killed.stderr, killed.stderr
    resumed = launch(tmp_path / "broken")
    assert resumed.returncode == 0, resumed.stderr

    whole = torch.load(tmp_path / "whole/ending0.pt")
    assert (whole["processes"], whole["steps"]) == (2, list(range(1, 16)))
    for rank in (0, 1):
        ending = torch.load(tmp_path / f"broken/ending{rank}.pt")
        assert ending["steps"] in (list(range(8, 16)), list(range(9, 16)))  # step 8 is saved if it was the best
        assert same(ending["weights"], whole["weights"])
    assert not same(whole["weights"], toy.Toy().state_dict())


@pytest.mark.parametrize(("change", "named"), [({"num_epochs": 6}, "num_epochs"), ({"train": rows(seed=5)}, "data")])
def test_a_checkpoint_of_another_run_is_refused(tmp_path, change, named):
    interrupted(8, output_dir=tmp_path)
    with pytest.raises(Conflict, match=f"other {named}:"):
        trainer(output_dir=tmp_path, **change).train()


def test_a_newer_checkpoint_format_is_refused(tmp_path):
    interrupted(4, output_dir=tmp_path)
    path = tmp_path / "checkpoint_best/manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"version": 2}))
    with pytest.raises(InvalidInput, match="format version 2"):
        trainer(output_dir=tmp_path).train()
