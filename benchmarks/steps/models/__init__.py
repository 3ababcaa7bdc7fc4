"""Ordinary Flax models, written in float32 as their users write them. Each maps a `Form` to a `Workload`."""

from benchmarks.steps.models import convolutional, encoders, llama, moe, simple, transformer, unfused
from benchmarks.steps.models.common import SAVED, Form, Workload

__all__ = ["CHECKPOINTED", "MAIN", "SAVED", "SPECIALISED", "WORKLOADS", "Form", "Workload"]

MAIN = ("gpt2", "llama", "vit", "resnet")
CHECKPOINTED = ("gpt2", "llama", "vit", "llama-8b")  # those that heed `Form.saved`
SPECIALISED = ("gpt2", "llama")  # and `Form.chunks`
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
