"""Ordinary Flax models, written in float32 as their users write them. Each maps a `Form` to a `Workload`."""

from benchmarks.steps.models import convolutional, encoders, llama, moe, simple, transformer, unfused
from benchmarks.steps.models.common import Form, Workload

__all__ = ["MAIN", "WORKLOADS", "Form", "Workload"]

MAIN = ("gpt2", "llama", "vit", "resnet")
WORKLOADS = {
    workload.__name__: workload
    for workload in (
        transformer.gpt2,
        llama.llama,
        transformer.vit,
        convolutional.resnet,
        encoders.encoder,
        encoders.bert,
        unfused.dropout,
        unfused.softcap,
        moe.moe,
        convolutional.unet,
        simple.lstm,
        simple.mlp,
        transformer.inference,
    )
}
