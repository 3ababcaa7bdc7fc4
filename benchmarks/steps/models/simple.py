"""An LSTM and a tiny MLP. They have no attention, so the expert's are the ones by hand."""

import flax.linen as nn

from benchmarks.steps.models.common import Form, classifier, language_model


class LSTM(nn.Module):
    vocab: int
    width: int
    form: Form

    @nn.compact
    def __call__(self, tokens):
        x = nn.Embed(self.vocab, self.width, dtype=self.form.dtype)(tokens)
        for _ in range(self.form.layers(2)):
            x = nn.RNN(nn.OptimizedLSTMCell(self.width, dtype=self.form.dtype))(x)
        return nn.Dense(self.vocab, dtype=self.form.dtype)(x)


class MLP(nn.Module):
    form: Form

    @nn.compact
    def __call__(self, x):
        for _ in range(self.form.layers(2)):
            x = nn.relu(nn.Dense(128, dtype=self.form.dtype)(x))
        return nn.Dense(10, dtype=self.form.dtype)(x)


def lstm(form):
    """A two-layer LSTM of width 1024, 128 x 256 tokens."""
    if form.small:
        return language_model(LSTM(512, 64, form), 4, 32)
    return language_model(LSTM(10000, 1024, form), 128, 256)


def mlp(form):
    """A 64-128-128-10 MLP on 32 rows, whose step is all overhead."""
    return classifier(MLP(form), 32, 64, classes=10)
