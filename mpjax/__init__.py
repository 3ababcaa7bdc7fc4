"""Automatic mixed precision for JAX."""

import importlib
from typing import Any

from mpjax import conv
from mpjax._base.errors import CheckError
from mpjax._base.policy import Policy
from mpjax._reports.audit import audit
from mpjax._reports.explain import explain
from mpjax._reports.plots import plot_loss_scale
from mpjax._training.info import Reason, StepInfo
from mpjax._training.loss_scale import LossScale
from mpjax._training.state import initialize, to_plain_state
from mpjax._training.step import train_step
from mpjax._transform.api.autocast import autocast, full_precision
from mpjax._transform.api.gradients import grad, value_and_grad
from mpjax._trees.batches import check_batch_sizes, pad_batch
from mpjax._trees.check import check_params
from mpjax._trees.finite import all_finite
from mpjax._trees.move import to
from mpjax._trees.precision import to_full_precision, to_reduced_precision

__version__ = "0.1.0"

__all__ = [
    "CheckError",
    "LossScale",
    "Policy",
    "Reason",
    "StepInfo",
    "all_finite",
    "audit",
    "autocast",
    "check_batch_sizes",
    "check_params",
    "conv",
    "explain",
    "full_precision",
    "grad",
    "initialize",
    "pad_batch",
    "plot_loss_scale",
    "to",
    "to_full_precision",
    "to_plain_state",
    "to_reduced_precision",
    "train_step",
    "value_and_grad",
]


def __getattr__(name: str) -> Any:
    # flax.nnx is slow to import, and only its users should pay for that.
    if name == "nnx":
        return importlib.import_module("mpjax.nnx")
    raise AttributeError(f"module 'mpjax' has no attribute {name!r}")
