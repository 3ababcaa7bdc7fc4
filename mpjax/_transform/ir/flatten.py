"""Turns a jaxpr into a graph, inlining `jit` calls so that patterns can be seen across them."""

import weakref
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, Var, jaxprs_in_params

from mpjax._base.internals import asks_to_be_inlined, is_softmax, stop_gradient_step, transforms, user_line
from mpjax._transform.ir.graph import Atom, Graph
from mpjax._transform.ir.primitives import is_product

# A call of at most this many steps is inlined however often it is used, if it has no products or asks to be.
_HELPER_STEPS = 200


class Contents(NamedTuple):
    """What a jaxpr holds, at any depth."""

    steps: int
    products: bool
    backward: bool  # products that reverse-mode differentiation made


_contents: weakref.WeakKeyDictionary[Jaxpr, Contents] = weakref.WeakKeyDictionary()


def contents(jaxpr: Any) -> Contents:
    """Counts the steps of `jaxpr` and looks for products, visiting each nested program once."""
    if jaxpr not in _contents:
        _contents[jaxpr] = _total([step_contents(eqn) for eqn in jaxpr.eqns])
    return _contents[jaxpr]


def step_contents(eqn: Any) -> Contents:
    """What one equation holds, itself included."""
    steps, products, backward = _total([contents(body) for body in jaxprs_in_params(eqn.params)])
    products = products or is_product(eqn)
    return Contents(steps + 1, products, backward or (products and {"jvp", "transpose"} <= transforms(eqn)))


def _total(parts: Sequence[Contents]) -> Contents:
    return Contents(sum(p.steps for p in parts), any(p.products for p in parts), any(p.backward for p in parts))


def flatten(jaxpr: Any, *, hoist_constants: bool = True) -> Graph:
    """The graph of `jaxpr`, without dead code.

    A large call that is used several times stays a call, so that it is transformed and compiled once.

    Args:
        jaxpr: A program, with its constants.
        hoist_constants: Whether to inline calls that hold constants. The bodies of control flow cannot take them.
    """
    uses = _call_sites(jaxpr)
    constants = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    steps = []

    def inline(eqn: Any) -> bool:
        if not is_plain_call(eqn):
            return False
        body = eqn.params["jaxpr"]
        size, products, _ = contents(body)
        is_helper = size <= _HELPER_STEPS and (not products or asks_to_be_inlined(eqn))
        return (hoist_constants or not body.consts) and (uses[body] == 1 or is_helper)

    def copy(body: Jaxpr, names: dict[Var, Atom], caller: Any) -> Sequence[Atom]:
        def renamed(atoms: Sequence[Atom]) -> list[Atom]:
            return [names[atom] if isinstance(atom, Var) else atom for atom in atoms]

        for eqn in body.eqns:
            source = eqn.source_info
            if caller is not None:  # JAX cuts a traceback at a call, so one in its own library has no user's line
                traceback = source.traceback if user_line(eqn) else caller.traceback
                source = source.replace(traceback=traceback, name_stack=caller.name_stack + source.name_stack)
            if inline(eqn):
                inner = eqn.params["jaxpr"]
                held = [Var(var.aval) for var in inner.constvars]
                constants.update(zip(held, inner.consts, strict=True))
                bound = dict(zip([*inner.constvars, *inner.invars], [*held, *renamed(eqn.invars)], strict=True))
                results = copy(
                    inner, bound, source.replace(name_stack=source.name_stack.extend(f"jit({eqn.params['name']})"))
                )
            elif is_softmax(eqn):
                inner = eqn.params["call_jaxpr"]
                results = copy(_with_fixed_shift(inner), dict(zip(inner.invars, renamed(eqn.invars))), source)
            else:
                results = [Var(var.aval) for var in eqn.outvars]
                steps.append(_as_square(eqn.replace(invars=renamed(eqn.invars), outvars=results, source_info=source)))
            names.update(zip(eqn.outvars, results, strict=True))
        return renamed(body.outvars)

    outputs = copy(jaxpr, {var: var for var in [*jaxpr.constvars, *jaxpr.invars]}, None)
    return Graph(jaxpr.invars, steps, outputs, constants).pruned()


def _as_square(eqn: Any) -> Any:
    """`pow(x, 2)`, as Keras writes a norm's squares, in the usual spelling. Any other step stays as it is."""
    if eqn.primitive.name != "pow" or eqn.invars[0].aval != eqn.outvars[0].aval:
        return eqn
    is_square = not eqn.invars[1].aval.shape and getattr(eqn.invars[1], "val", None) == 2
    return eqn.replace(primitive=lax.integer_pow_p, invars=eqn.invars[:1], params={"y": 2}) if is_square else eqn


def _with_fixed_shift(softmax: Jaxpr) -> Jaxpr:
    """A softmax whose maximum has no derivative. That cancels anyway, so the result needs no rule of its own."""
    eqns = []
    for eqn in softmax.eqns:
        if eqn.primitive.name == "reduce_max":
            largest = Var(eqn.outvars[0].aval)
            eqns += [eqn.replace(outvars=[largest]), stop_gradient_step(eqn, largest, eqn.outvars[0])]
        else:
            eqns.append(eqn)
    return softmax.replace(eqns=eqns)


def is_plain_call(eqn: Any) -> bool:
    """Whether `eqn` is a `jit` that places nothing, so that inlining it changes nothing."""
    if eqn.primitive.name != "jit" or eqn.params["compiler_options_kvs"]:
        return False
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    return not any(hasattr(sharding, "memory_kind") for sharding in shardings) and not any(layouts)


def _call_sites(root: Jaxpr) -> Counter[Jaxpr]:
    uses: Counter[Jaxpr] = Counter()
    pending = [root]
    while pending:
        for eqn in pending.pop().eqns:
            if eqn.primitive.name == "jit":
                body = eqn.params["jaxpr"]
                uses[body] += 1
                if uses[body] == 1:
                    pending.append(body)
    return uses
