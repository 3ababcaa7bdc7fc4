"""The train step for a Flax `TrainState`."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mpjax._base.errors import as_flag
from mpjax._base.paths import path_name
from mpjax._training.compiled import Prepared, Settings, Step, split_settings
from mpjax._training.direct import unguarded
from mpjax._training.gradients import PARAMS, batch_gradients
from mpjax._training.info import StepInfo
from mpjax._training.inputs import check_params_form, fold
from mpjax._training.memory import with_budget
from mpjax._training.objects import put_objects, take_objects
from mpjax._training.options import Options, step_options, unpack
from mpjax._training.record import Record
from mpjax._training.update import guarded_update, with_loss
from mpjax._training.weights import check_master_weights


def train_step(
    loss_fn: Callable[..., Any],
    *,
    has_aux: bool = False,
    mutable: str | Sequence[str] | None = None,
    accumulate: int = 1,
    weight: str | Callable[[Any], Any] | None = None,
    axis_name: Any = None,
    separate: Any = None,
    donate: bool = False,
    memory: str | float | None = None,
) -> Any:
    """Builds a jitted mixed-precision step, `step(state, batch, *rest, rng=None, **kw) -> (state, info)`.

    The state comes from `initialize`, and holds the policy. The update goes through `state.apply_gradients` with
    unscaled float32 gradients. A step that is not finite changes only `state.step` and `state.mpjax`, and `info` (a
    `StepInfo`) says why. A key given as `rng=` reaches `loss_fn` as `rng=`, folded with the step, the shard and the
    micro-batch. Other keywords reach it as they are; the step is compiled for each value of a flag or a string. What
    the loss does to NNX objects among its arguments reaches the caller.

    Args:
        loss_fn: `loss_fn(params, batch, *rest) -> loss`, written in float32.
        has_aux: Whether `loss_fn` returns `(loss, aux)`.
        mutable: A field of the state that the loss updates, such as `"batch_stats"`. Then it is
            `loss_fn(params, batch_stats, batch, *rest) -> (loss, new_batch_stats)`, or with `has_aux`,
            `(loss, (new_batch_stats, aux))`. Several fields are passed one after another and returned as a tuple.
        accumulate: How many micro-batches to cut the batch into. Part `i` has the rows `i::accumulate`.
        weight: What each micro-batch and shard counts for: `"equal"`, or a function of a part, such as its number of
            real tokens. Required with `accumulate`.
        axis_name: The `shard_map` or `pmap` axis, or axes, that the batch is spread over.
        separate: Other such axes, along which each device trains a model of its own. `axis_name=()` says so of all.
        donate: Whether to update the state in place, which invalidates the one passed in.
        memory: A limit on the step's peak on each device: a size such as `"21GiB"`, a number of bytes, or a share of
            the card such as `"80%"`. The step recomputes what costs least time, and its results do not change. By
            default the limit is the card's.

    Example:
        >>> import jax.numpy as jnp, mpjax, optax
        >>> from flax.training.train_state import TrainState
        >>> state = TrainState.create(apply_fn=None, params={"w": jnp.ones(8)}, tx=optax.sgd(0.5))
        >>> step = mpjax.train_step(lambda params, x: (x @ params["w"]).mean())
        >>> state, info = step(mpjax.initialize(state, "bf16"), jnp.ones((2, 8)))
        >>> float(info.loss), bool(info.skipped), float(state.params["w"][0])
        (8.0, False, 0.5)
    """
    options = step_options(loss_fn, accumulate, weight, axis_name, separate, donate, memory)
    return _StateStep(loss_fn, options, _field_names(mutable), as_flag("train_step", "has_aux", has_aux))


class _StateStep(Step):
    """The step for a `TrainState`. It has the other methods of its jitted function too, such as `eval_shape`."""

    def __init__(self, loss_fn: Any, options: Options, fields: tuple[str, ...], has_aux: bool) -> None:
        super().__init__(options)
        self._loss_fn, self._fields, self._has_aux = loss_fn, fields, has_aux

        def step(state: Any, batch: Any, *rest: Any, rng: Any = None, _settings: Settings = (), **named: Any) -> Any:
            given, nodes = take_objects((batch, (rest, named)))
            graph = None
            if nodes:
                objects = _graphs().Objects(None, None, nodes)
                graph = _graphs().Graph(objects.definition, objects.values)
            state, info, outcome = self._run(state, graph, given, rng, _settings)
            if graph and (outcome.structure or jax.tree.leaves(outcome)):
                names = [name for name, value in zip(graph.leaves, outcome.values) if value is not None]
                raise TypeError(
                    f"train_step: the loss changed {repr(names[0]) if names else 'an attribute'} of an NNX object, "
                    "and inside jit, scan or lower the change would be lost. Call the step directly, or use "
                    "mpjax.nnx.train_step; for random numbers there is also rng=."
                )
            return state, info

        def step_with_objects(state: Any, values: Any, given: Any, rng: Any, *, definition: Any, settings: Any) -> Any:
            return self._run(state, _graphs().Graph(definition, values), given, rng, settings)

        jit = functools.partial(jax.jit, donate_argnums=(0,) if options.donate else ())
        self._jitted = jit(step, static_argnames="_settings")
        self._with_objects = jit(step_with_objects, static_argnames="settings")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_jitted":
            raise AttributeError(name)
        return getattr(self._jitted, name)

    def prepare(self, state: Any, batch: Any, *rest: Any, **keywords: Any) -> Prepared:
        named, settings = split_settings(keywords)
        static = {"_settings": settings} if settings else {}
        return Prepared(self._jitted, (state, batch, *rest), named, static, lambda results: results)

    def __call__(self, state: Any, batch: Any, *rest: Any, **keywords: Any) -> tuple[Any, StepInfo]:
        _record_of(state)
        call = self.prepare(state, batch, *rest, **keywords)
        named = {name: value for name, value in call.kwargs.items() if name != "rng"}
        given, nodes = take_objects((batch, (rest, named)))
        if nodes and not any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state.step, given, nodes))):
            objects = _graphs().Objects(None, None, nodes)
            static = {"definition": objects.definition, "settings": call.static.get("_settings", ())}
            state, info, outcome = self._with_objects(state, objects.values, given, keywords.get("rng"), **static)
            objects.update(outcome)
            return state, info
        return call.run()

    def _run(self, state: Any, graph: Any, given: Any, rng: Any, settings: Settings) -> tuple[Any, StepInfo, Any]:
        """The next state, the report, and the outcome for the NNX objects in `graph`, if there are any."""
        options, record, own = self.options, _record_of(state), _variables_of(state, self._fields)
        tx = getattr(state, "tx", None)
        record.check()
        check_params_form(state.params, options, record)
        check_master_weights(state.params, tx, record.policy)

        def objective(params: Any, variables: dict[str, Any], batch: Any, rest: Any, rng: Any) -> Any:
            def call(nodes: Any) -> Any:
                part, (args, named) = put_objects((batch, rest), nodes[2])
                keys = named | dict(settings) | ({} if rng is None else {"rng": rng})
                return self._loss_fn(params, *(variables[name] for name in own), part, *args, **keys)

            values = {name: value for name, value in variables.items() if name not in own}
            output, written, created = graph.run(call, values, options.axes) if graph else (call([()] * 3), {}, {})
            loss, changed, aux = self._read(output, variables)
            return loss, changed | written, (aux, created)

        values, totals = (graph.values, graph.totals(options.axes)) if graph else ({}, ())
        variables = own | values
        options = with_budget(options, (state, values), state.params, getattr(state, "opt_state", None), given)
        result = batch_gradients(
            objective, options, record, state.params, variables, given[0], given[1], fold(rng, state.step), totals
        )
        aux, created = result.aux
        in_fields = {name: result.changed[name] for name in own}
        if PARAMS in result.changed:
            in_fields["params"] = result.changed[PARAMS]

        def apply(both: Any, grads: Any) -> Any:
            state, values = both
            swap = {} if tx is None else {"tx": with_loss(tx, result.loss)}
            new = unguarded(dataclasses.replace(state, **in_fields, **swap), grads=grads)
            written = {name: result.changed.get(name, value) for name, value in values.items()}
            return dataclasses.replace(new, **dict.fromkeys(swap, tx)), written

        (new, values), record, info = guarded_update(
            apply,
            (state, values),
            record,
            result._replace(aux=aux),
            variables=variables | {PARAMS: state.params},
            opt_state=getattr(state, "opt_state", state),
            step=state.step,
        )
        outcome = graph and graph.outcome(values | graph.streams(result.changed), created, donated=False)
        return dataclasses.replace(new, step=state.step + 1, mpjax=record), info, outcome

    def _read(self, output: Any, variables: dict[str, Any]) -> tuple[Any, dict[str, Any], Any]:
        """The loss, the new fields and `aux`, from what the loss function returned."""
        fields, has_aux = self._fields, self._has_aux
        if not fields:
            loss, aux = unpack(output, 2, "(loss, aux)") if has_aux else (output, None)
            return loss, {}, aux
        names = ", ".join(f"new_{name}" for name in fields)
        names = f"({names})" if len(fields) > 1 else names
        form = f"(loss, ({names}, aux))" if has_aux else f"(loss, {names})"
        loss, extra = unpack(output, 2, form)
        new, aux = unpack(extra, 2, form) if has_aux else (extra, None)
        values = unpack(new, len(fields), form) if len(fields) > 1 else (new,)
        return loss, {name: _shaped_like(name, value, variables[name]) for name, value in zip(fields, values)}, aux


def _graphs() -> Any:
    # It imports flax.nnx, which is slow, so only those who pass NNX objects pay for that.
    return importlib.import_module("mpjax._training.graphs")


def _field_names(mutable: Any) -> tuple[str, ...]:
    names = (mutable,) if isinstance(mutable, str) else mutable or ()
    if not isinstance(names, tuple | list) or not all(isinstance(name, str) for name in names):
        raise ValueError(
            f"train_step: mutable must name a field of the state, like 'batch_stats', but got {mutable!r}."
        )
    if taken := {"step", "params", "opt_state", "mpjax"}.intersection(names):
        raise ValueError(f"train_step: mutable cannot name {taken.pop()!r}, which the step updates itself.")
    return tuple(names)


def _record_of(state: Any) -> Record:
    if not isinstance(record := getattr(state, "mpjax", None), Record):
        raise TypeError(
            f"train_step: the state, a {type(state).__name__}, has no policy. "
            "Call state = mpjax.initialize(state, 'bf16') first."
        )
    if getattr(state.step, "ndim", 0):
        raise ValueError(
            f"train_step: state.step has shape {state.step.shape}, as in a state replicated for pmap. "
            "Call the step inside jax.pmap, or unreplicate the state."
        )
    return record


def _variables_of(state: Any, names: tuple[str, ...]) -> dict[str, Any]:
    fields = [field.name for field in dataclasses.fields(state) if field.metadata.get("pytree_node", True)]
    if missing := [name for name in names if name not in fields]:
        raise ValueError(
            f"train_step: mutable names {missing[0]!r}, but the state's fields are {', '.join(fields)}. "
            "Subclass TrainState and add the field."
        )
    return {name: getattr(state, name) for name in names}


def _shaped_like(name: str, new: Any, old: Any) -> Any:
    """`new` in the containers of `old`, since Flax may return a dict for a FrozenDict."""
    found, expected = ({path_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)} for tree in (new, old))
    for path in (*expected, *found):
        shapes = [jax.numpy.shape(side[path]) if path in side else "nothing" for side in (found, expected)]
        if shapes[0] != shapes[1]:
            wrapped = any(key.startswith(f"{name}/") for key in found)
            raise ValueError(
                f"train_step: the new {name} that loss_fn returned has {shapes[0]} at {path!r}, but state.{name} has "
                f"{shapes[1]}. " + (f"Return updates[{name!r}], not updates." if wrapped else "They must match.")
            )
    return jax.tree.unflatten(jax.tree.structure(old), [found[path] for path in expected])
