"""JAX primitives, by name, grouped by what the transform may assume of them. Any other runs as written."""

import math
from typing import Any

from jax.extend.core import jaxprs_in_params

# Tensor cores speed these up, so their operands are rounded.
PRODUCTS = frozenset({"dot_general", "conv_general_dilated", "ragged_dot_general"})

# The kernels of fused attention, with the number of matmuls in each.
ATTENTION = {"fused_attention": 2, "fused_attention_backward": 5}

# A product that sums at most this many terms is an outer product or a small rotation, and no faster in half.
TINY_DEPTH = 4

# Each result element depends on the operands' elements at the same position, and costs a few instructions.
ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atanh atanpi cbrt ceil clamp
    convert_element_type cos cosh cospi div eq erf erf_inv erfc exp exp2 exp2m1 expm1 floor ge gt
    integer_pow is_finite le log log1p log2 log2p1 logistic lt max min mul ne neg not one_minus_square or polynomial pow
    reduce_precision rem round rsqrt select_n sign sin sinh sinpi sqrt square stop_gradient sub tan tanh tanpi widened
    xor""".split()  # noqa: SIM905
)

# The value and its derivative pass through unchanged.
ANNOTATIONS = frozenset({"copy", "name", "pvary", "reshard", "sharding_constraint"})

# The same elements, in another shape or order.
LAYOUT = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose"})

# Elements are picked or placed without arithmetic.
MOVES = frozenset({"concatenate", "dynamic_slice", "pad", "rev", "slice", "split", "stack", "tile", "unstack"})

# XLA folds these into the kernel that reads their result, so running them again is nearly free.
FUSIBLE = ELEMENTWISE | ANNOTATIONS | LAYOUT | MOVES | {"iota"}

# They magnify an operand's error by its condition number, or are undefined a rounding error past 1.
ILL_CONDITIONED = frozenset(
    """acos acosh asin atanh cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg
    householder_product lu ormqr qr schur svd triangular_solve tridiagonal tridiagonal_solve""".split()  # noqa: SIM905
)

# They turn an operand's absolute error into a relative one, or into another choice.
MAGNIFYING = frozenset({"argmax", "argmin", "cos", "cospi", "exp", "exp2", "sin", "sinpi", "top_k"})

# They put their operand's elements in order, or pick the first of that order.
RANKINGS = frozenset({"approx_top_k", "argmax", "argmin", "sort", "top_k"})

_WITHIN_ELEMENTWISE = ("bitcast_convert_type", "broadcast_in_dim", "pvary", "shift_left", "shift_right_arithmetic")


def is_product(eqn: Any) -> bool:
    """Whether `eqn` is one of JAX's products or one that already rounds."""
    return eqn.primitive.name.removeprefix("rounded_") in PRODUCTS


def is_elementwise(eqn: Any) -> bool:
    """Whether `eqn` is elementwise, counting activations with a custom derivative, such as `relu`."""
    if eqn.primitive.name in ("custom_jvp_call", "jit"):
        return all(
            is_elementwise(inner) or inner.primitive.name in _WITHIN_ELEMENTWISE
            for body in jaxprs_in_params(eqn.params)
            for inner in body.eqns
        )
    return eqn.primitive.name in ELEMENTWISE


def is_on_mesh(atom: Any) -> bool:
    """Whether a value's type shows that XLA may divide it among devices."""
    mesh: Any = getattr(atom.aval, "sharding", None) and atom.aval.sharding.mesh
    return bool(mesh) and any(count > 1 and axis not in mesh.manual_axes for axis, count in mesh.shape.items())


def size(atom: Any) -> int:
    """The number of elements of a variable or literal."""
    return count(getattr(atom.aval, "shape", ()))


def count(dims: Any) -> int:
    """The product of `dims`. A symbolic dimension, as under `jax.export`, is taken to be large."""
    return math.prod(dim if isinstance(dim, int) else 1024 for dim in dims)


def depth(eqn: Any) -> int:
    """How many terms a product sums into each element of its result."""
    if eqn.primitive.name == "conv_general_dilated":
        kernel = eqn.invars[1].aval.shape
        return count(kernel[axis] for axis in eqn.params["dimension_numbers"].rhs_spec[1:])
    (contracted, _), _ = dot_dimensions(eqn)
    return count(eqn.invars[0].aval.shape[axis] for axis in contracted)


def flops(eqn: Any) -> int:
    """The multiplications and additions of a product."""
    total = 2 * size(eqn.outvars[0]) * depth(eqn)
    if eqn.primitive.name == "ragged_dot_general":
        ragged = eqn.params["ragged_dot_dimension_numbers"].lhs_ragged_dimensions[0]
        if ragged in dot_dimensions(eqn)[0][0]:  # each group sums only its own stretch
            return total // max(count(eqn.invars[2].aval.shape[-1:]), 1)
    return total // count(eqn.params.get("lhs_dilation") or ())


def free_axes(eqn: Any, side: int) -> list[int]:
    """The axes of a dot's left (0) or right (1) operand that are neither summed nor shared with the other."""
    contracted, batch = dot_dimensions(eqn)
    return [axis for axis in range(eqn.invars[side].aval.ndim) if axis not in (*contracted[side], *batch[side])]


def dot_dimensions(eqn: Any) -> Any:
    """The contracted and batch axes of a dot or a ragged dot."""
    if eqn.primitive.name == "ragged_dot_general":
        return eqn.params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    return eqn.params["dimension_numbers"]
