"""The step benchmark: its rivals, its clock, its cost model and its command."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree

from benchmarks.steps import h100, report, timing
from benchmarks.steps.__main__ import main
from benchmarks.steps.models import SPECIALISED, WORKLOADS, Form
from benchmarks.steps.variants import POLICIES, RIVALS, program, rival

SMALL = Form(small=True, depth=0.5)


def arguments(name):
    """Random weights of the right shapes, which cost no compiling."""
    workload, random = WORKLOADS[name](SMALL), np.random.default_rng(0)

    def draw(x):
        return random.normal(0, np.prod(x.shape[:-1]) ** -0.5, x.shape).astype(x.dtype)

    return jax.tree.map(draw, jax.eval_shape(workload.init, jax.random.key(0))), workload.batch(jax.random.key(1))


@pytest.mark.parametrize("name", WORKLOADS)
def test_the_expert_computes_the_same_function(name):
    args, workload = arguments(name), WORKLOADS[name]
    plain, rewritten = (jax.jit(workload(form).fun)(*args) for form in (SMALL, SMALL._replace(kernel="xla")))
    np.testing.assert_allclose(rewritten, plain, rtol=1e-5, atol=1e-5)
    expert = jax.jit(rival(workload, "expert", SMALL, "xla"))(*args)
    assert expert.dtype == jnp.float32
    assert 0 < jnp.linalg.norm(expert - plain) < 0.1 * jnp.linalg.norm(plain)


@pytest.mark.parametrize("name", SPECIALISED)
def test_the_specialists_loss_and_checkpoints_change_no_gradient(name):
    (params, batch), workload = arguments(name), WORKLOADS[name]
    rewritten = workload(SMALL._replace(chunks=8, saved="inputs"))
    renamed = ravel_pytree(jax.tree.map(jnp.zeros_like, jax.eval_shape(rewritten.init, jax.random.key(0))))[1]
    found = jax.jit(jax.value_and_grad(rewritten.fun))(renamed(ravel_pytree(params)[0]), batch)
    expected = jax.jit(jax.value_and_grad(workload(SMALL).fun))(params, batch)
    np.testing.assert_allclose(ravel_pytree(found)[0], ravel_pytree(expected)[0], rtol=1e-4, atol=1e-5)


def test_casts_are_those_of_jmp():
    cast = pytest.importorskip("jmp").get_policy("p=f32,c=bf16,o=f32").cast_to_compute
    args, workload = arguments("mlp"), WORKLOADS["mlp"]
    assert rival(workload, "jmp", SMALL)(*args) == workload(SMALL).fun(*cast(args))


@pytest.mark.parametrize("variant", [*RIVALS, *POLICIES])
@pytest.mark.filterwarnings("ignore:mpjax runs none of this function's products in FP8")
def test_every_variant_trains(variant):
    built = program(WORKLOADS["mlp"], variant, SMALL)
    state, batch, step = built.state(jax.random.key(0)), built.batch(jax.random.key(1)), jax.jit(built.step)
    loss = WORKLOADS["mlp"](SMALL).fun
    before = loss(state.params, batch)
    for _ in range(10):
        state, _ = step(state, batch)
    assert loss(state.params, batch) < 0.8 * before


def test_depth_multiplies_the_layers():
    def blocks(depth):
        params = jax.eval_shape(WORKLOADS["gpt2"](Form(small=True, depth=depth)).init, jax.random.key(0))
        return sum(name.startswith("Block") for name in params)

    assert [blocks(0.01), blocks(1), blocks(2)] == [1, 4, 8]


def test_the_clock_leaves_out_the_warm_up_and_waits_for_each_step(monkeypatch):
    now, waits = [0.0], iter([7.0, 1.0, 1.0, 0.001, 0.002, 0.003, 0.004, 0.5])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: sum(now))
    found = timing.clock(lambda: now.append(0.001), lambda _: now.append(next(waits)), lambda: 2**31, steps=5)
    assert found == pytest.approx(timing.Timing(ms=4, spread_ms=2, host_ms=1, first_s=7.001, peak_gib=2))


def test_inference_is_timed():
    found = timing.measure(WORKLOADS["inference"], "bf16", SMALL, "tuned", steps=2)
    assert 0 < found.host_ms <= found.ms
    assert found.peak_gib is None


def test_the_table_has_ratios_and_room_for_a_rival_that_does_not_fit():
    text = report.table({"f32": {"note": "out of memory"}, "expert": {"ms": 4.0}, "bf16": {"ms": 3.0}})
    assert [line.split() for line in text.splitlines()] == [
        ["measured", "ms", "(/expert)"],
        ["f32", "-"],
        ["expert", "4.000", "(1.00)"],
        ["bf16", "3.000", "(0.75)"],
        ["f32:", "out", "of", "memory"],
    ]


@pytest.mark.slow
def test_the_command_times_real_steps(tmp_path, capsys):
    path = tmp_path / "figures.json"
    main(["MLP", "--only", "F32, bf16", "--small", "--measure", "--no-plan", "--steps", "3", "--json", str(path)])
    text, rows = capsys.readouterr().out, json.loads(path.read_text())["results"]["mlp"]
    assert "measured ms" in text
    assert "modelled" not in text
    assert list(rows) == ["f32", "bf16"]
    assert all(0 < row["ms"] < 1e3 * row["first_s"] for row in rows.values())


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["gpt3"], "expected some of gpt2, llama"),
        (["--only", "bf61"], "expected some of f32, jmp"),
        (["--depth", "0"], "expected a positive number"),
        (["--flags", "fast"], "choose from"),
        (["--no-measure", "--no-plan"], "--measure --small"),
    ],
)
def test_the_command_names_bad_input(argv, message, capsys):
    with pytest.raises(SystemExit):
        main(argv)
    assert message in capsys.readouterr().err


@pytest.mark.h100
def test_the_command_labels_what_it_only_models(capsys):
    main(["mlp", "--only", "f32,expert,bf16", "--no-measure", "--slowest", "2"])
    text = capsys.readouterr().out
    assert "measured ms" not in text
    for words in ("Nothing is measured", "modelled H100 ms (/expert)", "trace+compile CPU s (/f32)", "matmul bf16"):
        assert words in text


@pytest.mark.h100
def test_the_cost_of_a_matmul_and_of_a_pass_over_memory():
    x = jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    product, negation = h100.plan(jnp.matmul, x, x), h100.plan(jnp.negative, x)
    assert product.flops("matmul bf16") == pytest.approx(2 * 8192**3)
    assert product.ms == pytest.approx(1e3 * 2 * 8192**3 / (0.85 * 798e12) + 0.002)
    assert negation.ms == pytest.approx(1e3 * 4 * 8192**2 / 3e12 + 0.002)
    assert negation.peak_gib == 0.25


@pytest.mark.h100
def test_only_tuned_flags_give_matmuls_to_cublas():
    x = jax.ShapeDtypeStruct((1024, 1024), jnp.bfloat16)
    assert ["__cublas" in h100.plan(jnp.matmul, x, x, flags=flags).hlo for flags in ("default", "tuned")] == [
        False,
        True,
    ]


@pytest.mark.h100
def test_the_cost_of_attention_and_the_workspace_for_a_learned_bias():
    q, bias = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in ((8, 4096, 16, 64), (1, 16, 4096, 4096)))

    def loss(q, *bias):
        return jax.nn.dot_product_attention(q, q, q, *bias, implementation="cudnn").sum()

    plain, biased = h100.plan(jax.grad(loss), q), h100.plan(jax.grad(loss, (0, 1)), q, bias)
    flops = 4 * q.size * 4096
    assert plain.by_kind["attention bf16"] == pytest.approx(1e3 * flops * (1 / 536e12 + 2.5 / 405e12), abs=0.06)
    assert plain.working_gib - plain.temp_gib == pytest.approx(4 * q.size / 2**30, rel=0.02)
    assert biased.working_gib - biased.temp_gib == pytest.approx(4, rel=0.001)


def test_the_torch_model_is_the_same_gpt2():
    torch = pytest.importorskip("torch")
    from benchmarks.steps.torch_gpt2 import GPT2

    (params, tokens), model = arguments("gpt2"), GPT2(SMALL)

    def load(layer, *sources):
        weights = [s["kernel"].reshape(-1, s["bias"].size).T if "kernel" in s else s["scale"] for s in sources]
        layer.weight.data = torch.tensor(np.concatenate(weights))
        layer.bias.data = torch.tensor(np.concatenate([s["bias"].ravel() for s in sources]))

    model.words.weight.data, model.places.weight.data = (torch.tensor(params[f"Embed_{i}"]["embedding"]) for i in "01")
    load(model.norm, params["LayerNorm_0"])
    for i, block in enumerate(model.blocks):
        mine = params[f"Block_{i}"]
        attention = mine["MultiHeadDotProductAttention_0"]
        load(block.qkv, *(attention[name] for name in ("query", "key", "value")))
        load(block.out, attention["out"])
        for name, layer in zip(
            ("LayerNorm_0", "LayerNorm_1", "Dense_0", "Dense_1"), (block.norm1, block.norm2, block.up, block.down)
        ):
            load(layer, mine[name])
    assert sum(weight.numel() for weight in model.parameters()) == ravel_pytree(params)[0].size
    found = model(torch.tensor(np.asarray(tokens, np.int64))).item()
    assert found == pytest.approx(float(WORKLOADS["gpt2"](SMALL).fun(params, tokens)), rel=1e-5)
