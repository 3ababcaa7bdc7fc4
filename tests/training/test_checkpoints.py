import copy
import pathlib
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization, traverse_util
from flax.training.train_state import TrainState
from jax.tree_util import keystr

import mpjax
from mpjax import LossScale, Reason
from tests.training.helpers import (
    NormState,
    assert_identical,
    linear_loss,
    make_state,
    mlp_batch,
    norm_loss,
    norm_state,
    spoiled,
)

TX = optax.adam(1e-2)
STEP = mpjax.train_step(norm_loss, mutable="batch_stats")
FIXTURES = pathlib.Path(__file__).with_name("fixtures")


def through_orbax(state, template, folder):
    with pytest.importorskip("orbax.checkpoint").StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", state)
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", template)


def through_msgpack(state, template, _=None):
    return serialization.from_bytes(template, serialization.to_bytes(state))


def through_pickle(state, template, _=None):
    return serialization.from_state_dict(template, pickle.loads(pickle.dumps(serialization.to_state_dict(state))))


def run(state, steps):
    for i in steps:
        state, _ = STEP(state, spoiled(mlp_batch(i), "overflow") if i == 3 else mlp_batch(i))
    return state


@pytest.mark.parametrize("policy", ["f16", "p=bf16,c=f16"])
@pytest.mark.parametrize("through", [through_orbax, through_msgpack, through_pickle])
def test_a_resumed_run_is_identical_bounds_included(policy, through, tmp_path):
    scale = LossScale(1024, growth_interval=3, minimum=4, maximum=2048)
    saved = run(mpjax.initialize(norm_state(TX), policy, loss_scale=scale), range(6))
    resumed = run(through(saved, mpjax.initialize(norm_state(TX), policy), tmp_path), range(6, 10))
    assert_identical(resumed, run(saved, range(6, 10)))
    assert (resumed.mpjax.skipped, resumed.mpjax.loss_scale.value, resumed.mpjax.loss_scale.minimum) == (1, 2048, 4)


@pytest.mark.parametrize("other", ["f16", "f32", "p=bf16,c=bf16", mpjax.Policy(keep="Dense_0")])
def test_flax_refuses_to_restore_under_another_policy(other):
    with pytest.raises(ValueError, match=r"written under Policy\('bf16', param='f32'\)"):
        through_msgpack(mpjax.initialize(norm_state(TX), "bf16"), mpjax.initialize(norm_state(TX), other))


def test_after_orbax_the_step_notices_another_policy_until_it_is_adopted(tmp_path):
    state = through_orbax(mpjax.initialize(norm_state(TX), "bf16"), mpjax.initialize(norm_state(TX), "f32"), tmp_path)

    def own_step(state, _):
        return state.apply_gradients(grads=state.params)

    for update in (STEP, jax.jit(STEP), own_step, jax.jit(own_step)):
        with pytest.raises(ValueError, match=r"written under Policy\('bf16'"):
            update(state, mlp_batch())
    with pytest.raises(ValueError, match="written under"):
        STEP(jax.jit(lambda state: state)(state), mlp_batch())
    assert not STEP(mpjax.initialize(state, "f32"), mlp_batch())[1].skipped


def test_a_mark_that_changes_inside_a_program_skips_the_step():
    def run(state):
        state = state.replace(mpjax=state.mpjax.replace(mark=state.mpjax.mark + 1))
        return mpjax.train_step(linear_loss)(state, 1.0)[1].reason

    assert jax.jit(run)(make_state({"w": jnp.ones(1)})) == Reason.CHECKPOINT_MISMATCH


def test_nnx_refuses_another_policy_s_checkpoint_and_can_change_policy():
    def build(policy):
        model = nnx.Linear(8, 8, rngs=nnx.Rngs(0))
        return model, mpjax.nnx.Optimizer(model, TX, wrt=nnx.Param, policy=policy)

    step, x, (model, optimizer) = mpjax.nnx.train_step(lambda m, x: m(x).mean()), jnp.ones((2, 8)), build("f32")
    nnx.update(optimizer, nnx.state(build("bf16")[1]))
    for update in (
        lambda: step(model, optimizer, x),
        lambda: nnx.jit(step)(model, optimizer, x),
        lambda: optimizer.update(model, nnx.state(model)),
    ):
        with pytest.raises(ValueError, match=r"written under Policy\('bf16'"):
            update()
    with pytest.raises(TypeError, match="model="):
        mpjax.initialize(optimizer, "p=bf16,c=f16")
    for policy, dtype, scale in [("p=bf16,c=f16", jnp.bfloat16, 2**16), ("bf16", jnp.float32, 1)]:
        assert mpjax.initialize(optimizer, policy, model=model) is optimizer
        info = step(model, optimizer, x)
        assert (bool(info.skipped), info.loss_scale) == (False, scale)
        assert model.kernel.dtype == optimizer.opt_state[0].mu["kernel"].dtype == dtype
    assert optimizer.opt_state[0].count[...] == 2


def test_the_checkpoint_decides_whether_bfloat16_has_a_scale():
    bare, scaled = (make_state({"w": jnp.ones(1)}, loss_scale=scale) for scale in (None, 8))
    assert through_msgpack(scaled, bare).mpjax.loss_scale.value == 8
    assert through_msgpack(bare, scaled).mpjax.loss_scale is None


def test_a_later_format_is_refused():
    state = make_state({"w": jnp.ones(1)})
    later = state.replace(mpjax=state.mpjax.replace(mark=state.mpjax.mark + (1 << 24)))
    for read in (lambda: through_msgpack(later, state), lambda: mpjax.initialize(later)):
        with pytest.raises(ValueError, match=r"format 2.*Upgrade"):
            read()


def test_from_a_plain_checkpoint_and_back():
    plain = norm_state(TX)
    plain = plain.apply_gradients(grads=jax.tree.map(jnp.ones_like, plain.params))
    state = mpjax.initialize(through_msgpack(plain, norm_state(TX)), "f16")
    assert_identical((state.params, state.opt_state), (plain.params, plain.opt_state))

    state = run(state, range(2))
    back = through_msgpack(mpjax.to_plain_state(state), norm_state(TX))
    assert (type(back), back.step, back.opt_state[0].count) == (NormState, 3, 3)
    assert_identical(
        (back.params, back.opt_state, back.batch_stats), (state.params, state.opt_state, state.batch_stats)
    )


def test_initializing_again_keeps_the_run_and_can_change_the_policy():
    state = run(mpjax.initialize(norm_state(TX), "p=bf16,c=f16"), range(5))
    again = mpjax.initialize(state, "p=bf16,c=f16")
    assert jax.tree.structure(again) == jax.tree.structure(state)
    assert_identical(again, state)

    switched = mpjax.initialize(state, "bf16")
    assert (type(switched), switched.mpjax.loss_scale, switched.mpjax.skipped) == (type(state), None, 1)
    widened = jax.tree.map(lambda x: x.astype(jnp.float32) if x.ndim else x, (state.params, state.opt_state))
    assert_identical((switched.params, switched.opt_state), widened)


def test_a_whole_state_can_be_pickled_and_copied():
    state = mpjax.initialize(TrainState(3, None, {"w": jnp.ones(2)}, None, ()), "f16")
    for copied in (pickle.loads(pickle.dumps(state)), copy.deepcopy(state)):
        assert jax.tree.structure(copied) == jax.tree.structure(state)
        assert_identical(copied, state)


# These files were written by release 0.1.0, after gradients of 1, 1e36 and 1 (NaN for 1e36 under bf16). Never rewrite
# them: a new format gets new files beside them.
@pytest.mark.parametrize(
    ("name", "policy", "scale"),
    [("format1_f16", "f16", 512), ("format1_bf16_stored", mpjax.Policy(param="bf16", keep="^w$"), 1)],
)
def test_format_1_still_opens_and_trains(name, policy, scale):
    data = (FIXTURES / f"{name}.msgpack").read_bytes()
    template = make_state({"w": jnp.zeros(8)}, optax.adam(0.25), policy)
    state = serialization.from_bytes(template, data)
    assert (state.step, state.mpjax.skipped, state.opt_state[0].count) == (3, 1, 2)
    state, info = mpjax.train_step(lambda p, x: linear_loss(p, x) + 0 * p["w"] @ p["w"])(state, jnp.ones(8))
    assert (bool(info.skipped), info.loss_scale) == (False, scale)
    np.testing.assert_allclose(np.asarray(state.params["w"], np.float32), -0.75, atol=0.01)

    # Orbax and NNX go by pytree paths, so those are part of the format too.
    stored = traverse_util.flatten_dict(serialization.msgpack_restore(data)["mpjax"], sep="/")
    optimizer = mpjax.nnx.Optimizer(nnx.Linear(1, 1, rngs=nnx.Rngs(0)), TX, wrt=nnx.Param, policy=policy)
    for record in (template.mpjax, nnx.to_pure_dict(nnx.state(optimizer))["mpjax"]):
        found = {keystr(path, simple=True, separator="/"): x.dtype for path, x in jax.tree.leaves_with_path(record)}
        assert found == {path: leaf.dtype for path, leaf in stored.items() if leaf is not None}
