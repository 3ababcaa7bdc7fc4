"""A ResNet classifier and a diffusion U-Net."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from benchmarks.steps.models.common import Form, Workload, classifier


class ResNet(nn.Module):
    stages: tuple[int, ...]
    width: int
    form: Form

    @nn.compact
    def __call__(self, x):
        conv = functools.partial(nn.Conv, use_bias=False, dtype=self.form.dtype)
        norm = functools.partial(nn.BatchNorm, use_running_average=False, dtype=self.form.dtype)
        x = nn.relu(norm()(conv(self.width, (7, 7), (2, 2))(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        for stage, blocks in enumerate(self.stages):
            for block in range(self.form.layers(blocks)):
                width, stride = self.width << stage, 2 if stage and not block else 1
                y = nn.relu(norm()(conv(width, (1, 1))(x)))
                y = nn.relu(norm()(conv(width, (3, 3), stride)(y)))
                y = norm(scale_init=nn.initializers.constant(0.2))(conv(4 * width, (1, 1))(y))
                x = nn.relu(y + (x if block else norm()(conv(4 * width, (1, 1), stride)(x))))
        return nn.Dense(1000, dtype=self.form.dtype)(x.mean((1, 2)))


class UNet(nn.Module):
    widths: tuple[int, ...]
    blocks: int
    form: Form

    @nn.compact
    def __call__(self, x, time):
        dtype, channels = self.form.dtype, x.shape[-1]
        conv = functools.partial(nn.Conv, kernel_size=(3, 3), dtype=dtype)
        norm = functools.partial(nn.GroupNorm, num_groups=8, dtype=dtype)
        angle = time[:, None] * jnp.exp(-jnp.log(10000.0) * jnp.arange(64) / 64)
        time = nn.silu(nn.Dense(4 * self.widths[0], dtype=dtype)(jnp.hstack([jnp.sin(angle), jnp.cos(angle)])))

        def blocks(x, width):
            for _ in range(self.form.layers(self.blocks)):
                h = conv(width)(nn.silu(norm()(x))) + nn.Dense(width, dtype=dtype)(time)[:, None, None]
                h = conv(width)(nn.silu(norm()(h)))
                x = h + (x if x.shape[-1] == width else conv(width, kernel_size=(1, 1))(x))
            return x

        def attention(x):
            qkv = conv(3 * x.shape[-1], kernel_size=(1, 1))(norm()(x))
            q, k, v = (part.reshape(len(x), -1, 4, x.shape[-1] // 4) for part in jnp.split(qkv, 3, -1))
            a = self.form.attention(q, k, v) if self.form.kernel else nn.dot_product_attention(q, k, v)
            return x + conv(x.shape[-1], kernel_size=(1, 1))(a.reshape(x.shape))

        x, skips = conv(self.widths[0])(x), []
        for width in self.widths[:-1]:
            skips.append(blocks(x, width))
            x = conv(width, strides=2)(skips[-1])
        x = attention(blocks(x, self.widths[-1]))
        for skip in reversed(skips):
            x = nn.ConvTranspose(skip.shape[-1], (4, 4), (2, 2), dtype=dtype)(x)
            x = blocks(jnp.concatenate([x, skip], -1), skip.shape[-1])
        return conv(channels)(nn.silu(norm()(x)))


def resnet(form):
    """ResNet-50, 256 images of 224 x 224. It has no attention, so the expert's is the one by hand."""
    if form.small:
        return classifier(ResNet((1, 1, 1), 16, form), 8, 32, 32, 3)
    return classifier(ResNet((3, 4, 6, 3), 64, form), 256, 224, 224, 3)


def unet(form):
    """A diffusion U-Net, 64 images of 64 x 64: group norms, transposed convolutions, attention at the bottom."""
    model, size, side = (UNet((16, 32), 1, form), 4, 16) if form.small else (UNet((128, 256, 512), 2, form), 64, 64)

    def batch(key):
        images, noise = jax.random.normal(key, (2, size, side, side, 3))
        return images + noise, jax.random.randint(key, (size,), 0, 1000), noise

    def loss(params, batch):
        noisy, time, noise = batch
        return jnp.mean((model.apply({"params": params}, noisy, time).astype(jnp.float32) - noise) ** 2)

    return Workload(lambda key: model.init(key, *batch(key)[:2])["params"], batch, loss)
