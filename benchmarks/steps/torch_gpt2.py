"""The same GPT-2 in PyTorch, with `torch.autocast`, `torch.compile`, fused attention and fused AdamW."""

import torch
from torch import nn
from torch.nn import functional

from benchmarks.steps.models import Form
from benchmarks.steps.models.transformer import gpt2_size
from benchmarks.steps.timing import Timing, clock


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width, eps=1e-6), nn.LayerNorm(width, eps=1e-6)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.norm2(x)), approximate="tanh"))


class GPT2(nn.Module):
    """From tokens to the loss, so that the compiler sees the cross-entropy too."""

    def __init__(self, form: Form):
        super().__init__()
        like, _, length = gpt2_size(form)
        self.words, self.places = nn.Embedding(like.vocab, like.width), nn.Embedding(length, like.width)
        self.blocks = nn.Sequential(*(Block(like.width, like.heads) for _ in range(form.layers(like.depth))))
        self.norm = nn.LayerNorm(like.width, eps=1e-6)
        for table in (self.words, self.places):
            nn.init.normal_(table.weight, std=like.width**-0.5)

    def forward(self, tokens):
        x = self.norm(self.blocks(self.words(tokens[:, :-1]) + self.places.weight))
        return functional.cross_entropy(functional.linear(x, self.words.weight).flatten(0, 1), tokens[:, 1:].flatten())


def measure(form: Form, steps: int, device: str = "cuda") -> Timing:
    """Times one AdamW step."""
    like, size, length = gpt2_size(form)
    model = torch.compile(GPT2(form).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=1e-4, fused=True)
    tokens = torch.randint(like.vocab, (size, length + 1), device=device)

    def launch():
        with torch.autocast(device, torch.bfloat16):
            loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    peak_bytes = torch.cuda.max_memory_allocated if device == "cuda" else lambda: None
    return clock(launch, lambda _: torch.get_device_module(device).synchronize(), peak_bytes, steps)
