"""Mixed-precision training for Flax NNX: an optimizer that holds the policy, and the train step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mpjax._base.dtypes import BF16, F32
from mpjax._base.errors import as_flag
from mpjax._base.policy import Policy, as_policy
from mpjax._training.compiled import Prepared, Settings, Step, split_settings
from mpjax._training.gradients import Gradients, batch_gradients
from mpjax._training.graphs import Graph, Objects, value_of
from mpjax._training.info import StepInfo
from mpjax._training.inputs import check_optimizer, fold
from mpjax._training.loss_scale import LossScale
from mpjax._training.memory import with_budget
from mpjax._training.objects import put_objects, take_objects
from mpjax._training.options import Options, step_options, unpack
from mpjax._training.record import new_record, place_like
from mpjax._training.storage import store
from mpjax._training.update import guarded_update, with_loss, without_loss
from mpjax._training.weights import check_master_weights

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

    mpjax: Any

    def __init__(
        self,
        model: Any,
        tx: optax.GradientTransformation,
        *,
        wrt: Any,
        policy: Policy | str = "bf16",
        loss_scale: LossScale | float | None = None,
    ) -> None:
        settled = as_policy(policy)
        check_optimizer("Optimizer", tx)
        super().__init__(model, tx, wrt=wrt)
        self._initialize(model, settled, loss_scale)

    def _initialize(self, model: Any, policy: Policy, loss_scale: Any) -> None:
        """Takes on `policy`, for the constructor and for `mpjax.initialize`."""
        previous = nnx.as_pure(self.mpjax) if hasattr(self, "mpjax") else None
        record = new_record(policy, None if loss_scale is None else nnx.as_pure(loss_scale), previous)
        moves = policy.param != (F32 if previous is None else previous.policy.param)
        if moves and model is None:
            raise TypeError(f"initialize: {policy!r} stores the weights in another dtype. Pass model= too.")
        params = self.step[...] if model is None else nnx.as_pure(nnx.state(model, self.wrt))
        if model is not None:
            check_master_weights(params, self.tx, policy, also=previous.policy.param if previous and moves else F32)
            if moves or policy.param == BF16:
                params, opt_state = store(params, self.opt_state, policy.param)
                nnx.update(model, params)
                self.opt_state = nnx.data(opt_state)
        step, record = place_like((self.step[...], record), self.step[...], params)
        self.step.set_value(step)
        self.mpjax = nnx.data(jax.tree.map(nnx.OptState, record))

    def update(self, model: Any, grads: Any, /, **kwargs: Any) -> Any:
        """Applies unscaled gradients as `nnx.Optimizer` does, guarded as in the train step, and returns the updates.

        If they or the update are not finite, only `step` and `mpjax` change, and the updates are zero. The loss scale
        is adjusted, and weights stored in bfloat16 are rounded stochastically. The train step calls this method too,
        so an override runs.
        """
        if getattr(self, "_inside_guard", False):
            return super().update(model, grads, **kwargs)
        objects, (named, settings) = Objects(model, self, []), split_settings(kwargs)
        grads = nnx.as_pure(nnx.state(grads, self.wrt) if _has_variables(grads) else grads)
        outcome, updates = _update(objects.values, grads, named, definition=objects.definition, settings=settings)
        objects.update(outcome)
        return updates


def _has_variables(tree: Any) -> bool:
    def is_variable(node: Any) -> bool:
        return isinstance(node, nnx.Variable)

    return any(map(is_variable, jax.tree.leaves(tree, is_leaf=is_variable)))


@functools.partial(jax.jit, static_argnames="settings")
def _update(values: Any, grads: Any, named: dict[str, Any], *, definition: Any, settings: Settings) -> Any:
    graph = Graph(definition, values)
    optimizer, params = _trained(graph)
    given = dict(zip(graph.names(0, grads), (leaf for _, leaf in nnx.to_flat_state(grads))))
    if missing := [name for name in params if name not in given]:
        raise ValueError(
            f"Optimizer.update: there is no gradient for {missing[0]!r}, which wrt={optimizer.wrt!r} selects. "
            "Differentiate with argnums=nnx.DiffState(0, wrt)."
        )
    grads = {name: jnp.zeros_like(x, F32) if given[name] is None else given[name] for name, x in params.items()}

    def update(model: Any, optimizer: Any, grads: Any) -> Any:
        return Optimizer.update(optimizer, model, grads, **named, **dict(settings))

    values, updates, _ = _guarded(graph, optimizer, without_loss(grads, optimizer.mpjax.policy), update, keep=True)
    return graph.outcome(values, {}, donated=False), updates


def train_step(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    accumulate: int = 1,
    weight: str | Callable[[Any], Any] | None = None,
    axis_name: Any = None,
    separate: Any = None,
    donate: bool = False,
    memory: str | float | None = None,
) -> Any:
    """Builds a jitted step, `info = step(model, optimizer, batch, *rest, rng=None, **kw)`, that updates both in place.

    What the loss does to the model, and to NNX objects among its other arguments, reaches the caller. A skipped step
    keeps the weights, the optimizer's state and the statistics, while `optimizer.step` and random streams advance.
    The step has `trace` and `lower`, as a jitted function has.

    Args:
        loss_fn: `loss_fn(model, batch, *rest) -> loss`, or `(loss, aux)` with `has_aux`.
        has_aux: As for `mpjax.train_step`.
        accumulate: Likewise.
        weight: Likewise.
        axis_name: Likewise. Each shard draws its own numbers from the model's random streams.
        separate: Likewise.
        donate: Whether to reuse the variables' buffers, which invalidates other references to those arrays.
        memory: As for `mpjax.train_step`.

    Example:
        >>> import jax.numpy as jnp, mpjax
        >>> model = nnx.Linear(8, 2, rngs=nnx.Rngs(0))
        >>> optimizer = mpjax.nnx.Optimizer(model, optax.sgd(0.5), wrt=nnx.Param)
        >>> step = mpjax.nnx.train_step(lambda model, x: model(x).mean())
        >>> info = step(model, optimizer, jnp.ones((4, 8)))
        >>> bool(info.skipped), model.bias[...].tolist()
        (False, [-0.25, -0.25])
    """
    options = step_options(loss_fn, accumulate, weight, axis_name, separate, donate, memory)
    return _ModuleStep(loss_fn, options, as_flag("train_step", "has_aux", has_aux))


class _ModuleStep(Step):
    """The step for a module and its optimizer."""

    def __init__(self, loss_fn: Callable[..., Any], options: Options, has_aux: bool) -> None:
        super().__init__(options)
        donate = options.donate

        def step(values: Any, given: Any, rng: Any, *, definition: Any, settings: Settings) -> Any:
            def call(nodes: Any, given: Any, rng: Any) -> Any:
                batch, (args, named) = put_objects(given, nodes[2])
                keys = named | dict(settings) | ({} if rng is None else {"rng": rng})
                output = loss_fn(nodes[0], batch, *args, **keys)
                return unpack(output, 2, "(loss, aux)") if has_aux else (output, None)

            graph = Graph(definition, values)
            values, created, info = _step(call, options, graph, given, rng)
            return graph.outcome(values, created, donated=donate), info

        self._jitted = jax.jit(step, static_argnames="settings", donate_argnums=(0,) if donate else ())

    def prepare(self, model: Any, optimizer: Optimizer, batch: Any, *rest: Any, **keywords: Any) -> Prepared:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(
                f"mpjax.nnx.train_step: the second argument, a {type(optimizer).__name__}, has no policy. "
                "Create it with mpjax.nnx.Optimizer(model, tx, wrt=nnx.Param, policy='bf16')."
            )
        rng, (named, settings) = keywords.pop("rng", None), split_settings(keywords)
        given, others = take_objects((batch, (rest, named)))
        objects = Objects(model, optimizer, others)

        def finish(results: Any) -> StepInfo:
            objects.update(results[0])
            return results[1]

        args = objects.values, given, rng
        return Prepared(self._jitted, args, {"definition": objects.definition}, {"settings": settings}, finish)

    def __call__(self, model: Any, optimizer: Optimizer, batch: Any, *rest: Any, **keywords: Any) -> StepInfo:
        # NNX's transformations refuse a function with a keyword-only parameter, so `rng` is not declared here.
        return self.prepare(model, optimizer, batch, *rest, **keywords).run()

    def trace(self, *args: Any, **kwargs: Any) -> Any:
        call = self.prepare(*args, **kwargs)
        return _Stage(super().trace(*args, **kwargs), self, call.kwargs | call.static)


class _Stage:
    """JAX's traced, lowered or compiled form of an NNX step. The compiled one is called as the step is."""

    def __init__(self, stage: Any, step: Step, static: dict[str, Any]) -> None:
        self._stage, self._step, self._static = stage, step, static

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stage, name)

    def lower(self, *args: Any, **kwargs: Any) -> "_Stage":
        return _Stage(self._stage.lower(*args, **kwargs), self._step, self._static)

    def compile(self, *args: Any, **kwargs: Any) -> "_Stage":
        return _Stage(self._stage.compile(*args, **kwargs), self._step, self._static)

    def __call__(self, *args: Any, **kwargs: Any) -> StepInfo:
        call = self._step.prepare(*args, **kwargs)
        if call.kwargs | call.static != self._static:
            raise TypeError(
                "This step was compiled for modules with other attributes, or for other flags. Compile it again, as "
                "after model.train() or model.eval()."
            )
        return call._replace(jitted=self._stage, static={}).run()


def _trained(graph: Graph) -> tuple[Any, dict[str, Any]]:
    """The graph's optimizer, and the weights that it trains."""
    model, optimizer, _ = graph.build({})
    optimizer.mpjax.check()
    trained = nnx.as_pure(nnx.state(model, optimizer.wrt))
    check_master_weights(trained, optimizer.tx, optimizer.mpjax.policy)
    return optimizer, {name: graph.values[name] for name in graph.names(0, trained)}


def _step(call: Callable[..., Any], options: Options, graph: Graph, given: Any, rng: Any) -> Any:
    """Returns the graph's new values, the variables that the loss created, and the report."""
    optimizer, params = _trained(graph)
    taken = {*params, *graph.names(1, nnx.state(optimizer))}
    variables = {name: value for name, value in graph.values.items() if name not in taken}

    def objective(params: Any, variables: dict[str, Any], batch: Any, rest: Any, rng: Any) -> Any:
        run = functools.partial(call, given=(batch, rest), rng=rng)
        (loss, aux), changed, created = graph.run(run, params | variables, options.axes)
        return loss, changed, (aux, created)

    moments = {name: graph.values[name] for name in taken - params.keys()}
    options = with_budget(options, graph.values, params, moments, given)
    record, rng = nnx.as_pure(optimizer.mpjax), fold(rng, optimizer.step[...])
    result = batch_gradients(
        objective, options, record, params, variables, given[0], given[1], rng, graph.totals(options.axes)
    )
    aux, created = result.aux

    def update(model: Any, optimizer: Any, grads: Any) -> None:
        optimizer.tx = with_loss(optimizer.tx, result.loss)
        optimizer.update(model, grads)

    values, _, info = _guarded(graph, optimizer, result._replace(aux=aux), update, keep=False)
    return values | graph.streams(result.changed), created, info


def _guarded(graph: Graph, optimizer: Any, result: Gradients, update: Callable[..., Any], *, keep: bool) -> Any:
    """The graph's values after `update(model, optimizer, grads)` or a skip, its updates if `keep`, and the report."""

    def apply(before: Any, grads: dict[str, Any]) -> Any:
        nodes = model, optimizer, _ = graph.build(before[0] | result.changed)
        optimizer._inside_guard = True
        updates = update(model, optimizer, graph.state(graph.wrap(grads))[0])
        return {name: value_of(leaf) for name, leaf in graph.read(nodes).items()}, updates

    count = optimizer.step[...]
    zeros = nnx.as_pure(graph.state(graph.wrap(jax.tree.map(jnp.zeros_like, result.grads)))[0]) if keep else None
    (values, updates), record, info = guarded_update(
        apply,
        (graph.values, zeros),
        nnx.as_pure(optimizer.mpjax),
        result,
        variables=graph.values,
        opt_state=optimizer.opt_state,
        step=count,
    )
    ours = nnx.State({"step": count + 1, "mpjax": nnx.state(jax.tree.map(nnx.OptState, record))})
    values |= dict(zip(graph.names(1, ours), (value_of(leaf) for _, leaf in nnx.to_flat_state(ours))))
    return values, updates, info
