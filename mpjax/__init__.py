"""Automatic mixed precision for JAX."""

from mpjax import conv
from mpjax._base.errors import CheckError
from mpjax._base.policy import Policy
from mpjax._transform.autocast import autocast, full_precision
from mpjax._transform.gradients import value_and_grad
from mpjax._trees.batches import check_batch_sizes, pad_batch
from mpjax._trees.check import check_params
from mpjax._trees.finite import all_finite
from mpjax._trees.move import to
from mpjax._trees.precision import to_full_precision, to_reduced_precision

__all__ = [
    "CheckError",
    "Policy",
    "all_finite",
    "autocast",
    "check_batch_sizes",
    "check_params",
    "conv",
    "full_precision",
    "pad_batch",
    "to",
    "to_full_precision",
    "to_reduced_precision",
    "value_and_grad",
]
