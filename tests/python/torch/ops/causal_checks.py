"""What the tests of causal convolution share."""

import torch


def randn(device, dtype, *shapes):
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def assert_close(got, want):
    """`want` is in float64. The sums here have at most a thousand terms of about 1, which float32 adds within 1e-4."""
    eps = torch.finfo(got.dtype).eps
    torch.testing.assert_close(
        got.cpu().double(), want.cpu(), rtol=eps, atol=1e-12 if got.dtype == torch.float64 else 1e-4
    )


def assert_same_function(ours, theirs, tensors):
    """Compares two functions that return tuples, and their gradients."""
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    wide = [tensor.detach().cpu().double().requires_grad_() for tensor in tensors]
    got, want = ours(*leaves), theirs(*wide)
    upstream = [torch.randn(result.shape, dtype=result.dtype, device=result.device) for result in got]
    gradients = torch.autograd.grad(got, leaves, upstream)
    wide_gradients = torch.autograd.grad(want, wide, [gradient.cpu().double() for gradient in upstream])
    assert [gradient.dtype for gradient in gradients] == [tensor.dtype for tensor in tensors]
    for result, exact in zip((*got, *gradients), (*want, *wide_gradients), strict=True):
        assert_close(result, exact)
