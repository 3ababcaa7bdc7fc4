"""Two real processes, joined by jax.distributed on loopback."""

import contextlib
import json
import os
import pathlib
import socket
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest

import mpjax
from tests.training.helpers import make_state, mlp_loss, mlp_params, relative_error


@contextlib.contextmanager
def workers(folder, mode):
    """Starts both, and kills whatever is left of them at the end of the block or after three minutes."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # gRPC would send even loopback traffic through a proxy.
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    options = {"cwd": pathlib.Path(__file__).parents[2], "env": env | {"JAX_PLATFORMS": "cpu"}, "text": True}
    with contextlib.ExitStack() as stack:
        processes = []
        for rank in range(2):
            command = [sys.executable, "-m", "tests.training.worker", str(port), str(rank), str(folder), mode]
            process = stack.enter_context(
                subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options)
            )
            timer = threading.Timer(180, process.kill)
            timer.start()
            stack.callback(timer.cancel)
            stack.callback(process.kill)
            processes.append(process)
        yield processes


def finish(folder, mode):
    with workers(folder, mode) as processes:
        assert [process.wait() for process in processes] == [0, 0]
    first, second = (json.loads((folder / f"{mode}{rank}.json").read_text()) for rank in range(2))
    assert first == second
    return first


@pytest.mark.slow
def test_they_agree_on_skips_and_resume_after_being_killed(tmp_path):
    pytest.importorskip("orbax.checkpoint")
    from tests.training.worker import SCALE, TX, batch_at

    unbroken = finish(tmp_path, "unbroken")
    assert unbroken["skips"] == [2, 7]
    with workers(tmp_path, "interrupted") as processes:
        assert all("ready to be killed\n" in process.stdout for process in processes)
    assert finish(tmp_path, "resume") == {"skips": [7], "state": unbroken["state"]}

    state, step = make_state(mlp_params(), TX, "f16", loss_scale=mpjax.LossScale(**SCALE)), mpjax.train_step(mlp_loss)
    for i in range(10):
        state, _ = step(state, batch_at(i))
    together = jax.tree.unflatten(jax.tree.structure(state), map(np.array, unbroken["state"]))
    assert relative_error(together.params, state.params) < 1e-3
    assert together.mpjax.loss_scale.value == state.mpjax.loss_scale.value
