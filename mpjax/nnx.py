"""Mixed-precision training for Flax NNX: an optimizer that holds the policy, and the train step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from mpjax._base.dtypes import BF16, F32
from mpjax._base.paths import is_floating
from mpjax._base.policy import Policy, as_policy
from mpjax._training.gradients import batch_gradients
from mpjax._training.graphs import Graph, value_of
from mpjax._training.info import StepInfo
from mpjax._training.inputs import fold
from mpjax._training.loss_scale import LossScale
from mpjax._training.options import Options, step_options, unpack
from mpjax._training.record import new_record, place_like
from mpjax._training.storage import store
from mpjax._training.update import guarded_update, with_loss
from mpjax._training.weights import check_master_weights
from mpjax._transform.api.nnx_state import is_nnx
from mpjax._transform.ir.subsets import pick, put

__all__ = ["Optimizer", "train_step"]


class Optimizer(nnx.Optimizer):
    """An `nnx.Optimizer` that also holds the policy, the loss scale and the skip counters, in `mpjax`.

    Args:
        model: The module to train. With `Policy(param="bf16")`, the variables in `wrt` are narrowed in place.
        tx: Any optax transformation.
        wrt: A filter for the variables to train, such as `nnx.Param`. The others may have any dtype.
        policy: A `Policy`, or its name.
        loss_scale: As for `mpjax.initialize`.

    Example:
        >>> import mpjax
        >>> model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        >>> optimizer = mpjax.nnx.Optimizer(model, optax.adam(1e-3), wrt=nnx.Param, policy="f16")
        >>> float(optimizer.mpjax.loss_scale.value[...])
        65536.0
    """

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        wrt: Any,
        policy: Policy | str = "bf16",
        loss_scale: LossScale | float | None = None,
    ) -> None:
        settled, params = as_policy(policy), nnx.as_pure(nnx.state(model, wrt))
        record = new_record(settled, loss_scale)
        check_master_weights(params, tx, settled, also=F32)
        super().__init__(model, tx, wrt=wrt)
        if settled.param == BF16:
            params, opt_state = store(params, self.opt_state, BF16)
            nnx.update(model, params)
            self.opt_state = nnx.data(opt_state)
        step, record = place_like((self.step[...], record), self.step[...], params)
        self.step.set_value(step)
        self.mpjax = nnx.data(jax.tree.map(nnx.OptState, record))

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Applies `grads`, unchecked, as `nnx.Optimizer` does. The train step calls this, so an override runs."""
        weights = jax.tree.leaves(nnx.state(model, self.wrt)) if self.mpjax.policy.param == BF16 else ()
        if any(is_floating(weight) and weight.dtype == BF16 for weight in weights):
            raise TypeError(
                "Optimizer.update would round small updates away from weights stored in bfloat16. "
                "Train them with mpjax.nnx.train_step."
            )
        return super().update(model, grads, **kwargs)


def train_step(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    accumulate: int = 1,
    weight: str | Callable[[Any], Any] | None = None,
    axis_name: Any = None,
    donate: bool = False,
) -> Callable[..., StepInfo]:
    """Builds a jitted step, `info = step(model, optimizer, batch, *rest, rng=None)`, that updates both in place.

    What the loss does to the model's variables, and to NNX objects among `rest`, reaches the caller. A skipped step
    keeps the weights, the optimizer's state and the statistics, while `optimizer.step` and random streams advance.

    Args:
        loss_fn: `loss_fn(model, batch, *rest) -> loss`, or `(loss, aux)` with `has_aux`.
        has_aux: As for `mpjax.train_step`.
        accumulate: Likewise.
        weight: Likewise.
        axis_name: Likewise. Each shard draws its own numbers from the model's random streams.
        donate: Whether to reuse the variables' buffers, which invalidates other references to those arrays.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        >>> optimizer = mpjax.nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> step = mpjax.nnx.train_step(lambda model, x: model(x).mean())
        >>> info = step(model, optimizer, jnp.ones((4, 8)))
        >>> bool(info.skipped), model.bias[...].tolist()
        (False, [-0.25, -0.25])
    """
    options = step_options(loss_fn, accumulate, weight, axis_name)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(2,) if donate else ())
    def pure_step(definition: Any, layout: Any, before: Any, batch: Any, arrays: Any, *, rng: Any = None) -> Any:
        def call(model: Any, others: Any, batch: Any, arrays: Any, rng: Any) -> Any:
            structure, positions = layout
            rest = structure.unflatten(put(arrays, positions, others))
            output = loss_fn(model, batch, *rest, **({} if rng is None else {"rng": rng}))
            return unpack(output, 2, "(loss, aux)") if has_aux else (output, None)

        graph = Graph(definition, before)
        values, sown, removed, info = _step(call, options, graph, batch, arrays, rng)
        # Frozen weights stay out of the results, which would copy them. Donated ones must come back.
        values = {name: value for name, value in values.items() if donate or not _same(value, graph.values[name])}
        bare = {name: values.pop(name) for name in list(values) if not isinstance(graph.leaves[name], nnx.Variable)}
        gone = {i: None for i, name in enumerate(graph.leaves) if name in removed}  # keys cross jit as they are
        return [values.get(name) for name in graph.leaves], graph.state(bare | sown), gone, info

    def step(model: Any, optimizer: Optimizer, batch: Any, *rest: Any, **keys: Any) -> StepInfo:
        # NNX's transformations refuse a function with a keyword-only parameter, so `rng` is not declared here.
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"mpjax.nnx.train_step: the second argument, a {type(optimizer).__name__}, has no policy. "
                "Create it with mpjax.nnx.Optimizer(model, tx, wrt=nnx.Param, policy='bf16')."
            )
        leaves, structure = jax.tree.flatten(rest, is_leaf=is_nnx)
        positions = tuple(i for i, leaf in enumerate(leaves) if is_nnx(leaf))
        nodes = (model, optimizer, pick(leaves, positions))
        # Plain lists cross the jit boundary at a fraction of the cost of an nnx.State.
        definition, flat = nnx.flatten(nodes)
        arrays = put(leaves, positions, [None] * len(positions))
        before = list(map(value_of, flat.leaves))
        after, attributes, removed, info = pure_step(definition, (structure, positions), before, batch, arrays, **keys)
        for variable, value in zip(flat.leaves, after):
            if value is not None:
                variable.set_raw_value(value)
        nnx.update(nodes, attributes)
        if removed:
            popped = {id(leaf) for leaf in pick(flat.leaves, removed)}
            for node in (model, *nodes[2]):
                if not isinstance(node, nnx.Variable):
                    nnx.pop(node, lambda _, leaf: id(leaf) in popped)
        return info

    return step


def _step(call: Callable[..., Any], options: Options, graph: Graph, batch: Any, arrays: Any, rng: Any) -> Any:
    """Returns the graph's new values, the variables that the loss created and removed, and the report."""
    model, optimizer, _ = graph.build({})
    record, count = nnx.as_pure(optimizer.mpjax), optimizer.step[...]
    trained = nnx.as_pure(nnx.state(model, optimizer.wrt))
    check_master_weights(trained, optimizer.tx, record.policy)
    params = {name: graph.values[name] for name in graph.names(0, trained)}
    taken = {*params, *graph.names(1, nnx.state(optimizer))}
    variables = {name: value for name, value in graph.values.items() if name not in taken}

    def of_type(kind: Any) -> set[str]:
        return {name for name, leaf in graph.leaves.items() if isinstance(leaf, kind)}

    # nnx.scan and its like hand back every variable as a new value, so weights and keys are taken as constant.
    keys, constant = of_type(nnx.RngKey), {*params, *of_type(nnx.Param | nnx.RngKey)}
    sown_forms: dict[str, Any] = {}
    removed: set[str] = set()

    def objective(params: Any, variables: dict[str, Any], batch: Any, arrays: Any, rng: Any) -> Any:
        values = params | variables
        if options.axes:
            values |= fold({name: values[name] for name in keys}, jax.lax.axis_index(options.axes))
        model, _, others = graph.build(values)
        loss, aux = call(model, others, batch, arrays, rng)
        changed, sown, leaves = {}, {}, graph.read((model, None, others))
        removed.update(variables.keys() - leaves.keys())
        for name, leaf in leaves.items():
            if name not in values or _form(value_of(leaf)) != _form(values[name]):
                sown[name], sown_forms[name] = jax.tree.flatten(leaf)
            elif name not in constant and not _same(value_of(leaf), values[name]):
                changed[name] = value_of(leaf)
        return loss, changed, (aux, sown)

    totals = graph.names_within(nnx.metrics.Average) if options.axes else ()
    result = batch_gradients(objective, options, record, params, variables, batch, arrays, fold(rng, count), totals)
    aux, sown = result.aux

    def apply(values: dict[str, Any], grads: dict[str, Any]) -> dict[str, Any]:
        nodes = model, optimizer, _ = graph.build(values | result.changed)
        optimizer.tx = with_loss(optimizer.tx, result.loss)
        optimizer.update(model, graph.state(graph.wrap(grads))[0])
        return {name: value_of(leaf) for name, leaf in graph.read(nodes).items()}

    values, record, info = guarded_update(
        apply,
        graph.values,
        record,
        result._replace(aux=aux),
        variables=variables,
        opt_state=optimizer.opt_state,
        step=count,
    )
    values |= {name: result.changed[name] for name in of_type(nnx.RngCount).intersection(result.changed)}
    ours = nnx.State({"step": count + 1, "mpjax": nnx.state(jax.tree.map(nnx.OptState, record))})
    values |= dict(zip(graph.names(1, ours), (value_of(leaf) for _, leaf in nnx.to_flat_state(ours))))
    return values, {name: sown_forms[name].unflatten(leaves) for name, leaves in sown.items()}, removed, info


def _same(new: Any, old: Any) -> bool:
    return all(a is b for a, b in zip(jax.tree.leaves(new), jax.tree.leaves(old)))


def _form(value: Any) -> Any:
    return jax.tree.structure(value), [jax.numpy.shape(leaf) for leaf in jax.tree.leaves(value)]
