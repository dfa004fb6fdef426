import pytest
import torch
from support import needs_cuda


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_cuda)])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def exact_float32(monkeypatch):
    """PyTorch's default allows TF32, and with it our split products."""
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
