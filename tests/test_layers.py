"""Imports point one way, and importing the package costs little."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "mpjax"
LAYERS = {
    "_base": 0,
    "_trees": 1,
    "conv": 1,
    "_transform": 2,
    "_training": 3,
    "nnx": 4,
    "_reports": 4,
    "_demo": 5,
    "_check": 6,
}
TRANSFORM = ("ir", "analysis", "ops", "rules", "storage", "pipeline", "custom_derivatives", "emit", "api")


@pytest.mark.parametrize(
    ("package", "layers"),
    [("mpjax", LAYERS), ("mpjax._transform", {name: i for i, name in enumerate(TRANSFORM)})],
    ids=["package", "transform"],
)
def test_no_layer_imports_one_above_it(package, layers):
    folder = PACKAGE.parent.joinpath(*package.split("."))
    for path in set(folder.rglob("*.py")) - set(folder.glob("__*.py")):
        own = path.relative_to(folder).parts[0].removesuffix(".py")
        for other in re.findall(rf"^from {package}(?:\.| import )(\w+)", path.read_text(), re.MULTILINE):
            assert other == own or layers[other] < layers[own], f"{path} imports {other}"


def test_few_modules_lie_loose_in_the_transform():
    assert len(list((PACKAGE / "_transform").glob("[a-z]*.py"))) <= 4


def test_private_jax_is_imported_in_one_place():
    assert [p.name for p in PACKAGE.rglob("*.py") if re.search(r"jax\._src|from jaxlib", p.read_text())] == [
        "internals.py"
    ]


def test_importing_starts_no_backend_and_leaves_nnx_alone():
    probe = (
        "import sys, mpjax, jax._src.xla_bridge as x; print(x.backends_are_initialized(), 'flax.nnx' in sys.modules)"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", probe], cwd=PACKAGE.parent, text=True).split() == ["False"] * 2
    )
