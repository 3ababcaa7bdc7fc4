"""One of the two processes of test_processes.py: `python -m tests.training.worker PORT RANK FOLDER MODE`."""

import json
import pathlib
import sys

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax.training.train_state import TrainState
from jax.experimental import multihost_utils

import mpjax
from tests.training.helpers import mlp_batch, mlp_loss, mlp_params, spoiled

TX = optax.adam(1e-2)
SCALE = {"value": 2**14, "growth_interval": 4}


def batch_at(step):
    """The whole batch. In steps 2 and 7 a row overflows, which only the second process holds."""
    return spoiled(mlp_batch(step), "overflow", rows=-1) if step in (2, 7) else mlp_batch(step)


def main(port, rank, folder, mode):
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    mesh = jax.make_mesh((4,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    rows = jax.NamedSharding(mesh, jax.P("data"))
    state = TrainState.create(apply_fn=None, params=mlp_params(), tx=TX)
    state = jax.device_put(state, jax.tree.map(lambda x: rows if np.ndim(x) else rows.update(spec=jax.P()), state))
    state = mpjax.initialize(state, "f16", loss_scale=None if mode == "resume" else mpjax.LossScale(**SCALE))
    step, skips = mpjax.train_step(mlp_loss, donate=True), []

    with ocp.StandardCheckpointer() as checkpointer:
        if mode == "resume":
            state = mpjax.initialize(checkpointer.restore(folder / "checkpoint", state), "f16")
        for i in range(int(state.step), 10):
            if mode == "interrupted" and i == 6:
                checkpointer.save(folder / "checkpoint", state)
                checkpointer.wait_until_finished()
            if mode == "interrupted" and i == 8:
                print("ready to be killed", flush=True)
                sys.stdin.read()
            own = jax.tree.map(lambda x: np.split(x, 2)[rank], batch_at(i))
            state, info = step(state, jax.make_array_from_process_local_data(rows, own))
            skips += [i] * bool(info.skipped)

    leaves = jax.tree.leaves(multihost_utils.process_allgather(state, tiled=True))
    (folder / f"{mode}{rank}.json").write_text(json.dumps({"skips": skips, "state": [x.tolist() for x in leaves]}))
    jax.distributed.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), pathlib.Path(sys.argv[3]), sys.argv[4])
