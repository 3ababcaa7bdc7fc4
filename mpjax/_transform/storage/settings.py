"""Decides how the storage of one program is chosen."""

from mpjax._transform.ir.graph import Graph
from mpjax._transform.ir.primitives import is_product
from mpjax._transform.rules.plan import Site, Storage
from mpjax._transform.storage.in_place import is_worth_updating

# What `Policy(disable=...)` can turn off here, with what it does.
SWITCHES = {
    "recompute": "the backward pass repeats elementwise work, so that less is stored",
    "packing": "the float32 input of a norm is stored in 16 bits",
    "update in place": "a large matmul takes in the sum, product or bias after it",
    "loop hoisting": "a scan's weights are joined and rounded outside it",
}


def storage_of(graph: Graph, site: Site) -> Storage:
    """The storage for a program that stands at `site`."""
    if site.checkpointed:
        return Storage("jax.checkpoint, a custom derivative or a while loop around it decides what is stored")
    if site.policy.disables("recompute"):
        return Storage("the policy turns it off")
    carried = range(site.fixed, site.fixed + (site.carried or 0))
    held = (x for i, x in enumerate(graph.inputs) if i < site.fixed or not (i in carried or site.inputs[i].activation))
    return Storage(
        held=frozenset(held),
        fixed=frozenset(graph.inputs[: site.fixed]),
        in_loop=site.carried is not None,
        packs=not site.policy.disables("packing"),
        keeps_slopes=site.scheduled and not site.policy.disables("update in place"),
        updates=not (site.scheduled or site.observer or site.policy.disables("update in place"))
        and any(is_worth_updating(step.outvars[0]) for step in graph.steps if is_product(step)),
    )
