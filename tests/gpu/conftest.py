import pytest

from tests.gpu import helpers


@pytest.fixture(params=["bf16", "f16"])
def policy(request):
    """Each half policy that the card has tensor cores for."""
    if request.param == "bf16" and not helpers.target().has_bf16:
        pytest.skip("the card has no bfloat16")
    return request.param


@pytest.fixture
def half():
    """The half policy that suits the card."""
    return "bf16" if helpers.target().has_bf16 else "f16"
