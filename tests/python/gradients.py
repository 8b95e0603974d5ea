"""Differentiates the operator, and judges the gradients against those of the token loop."""

import torch

from oracle import assert_close, run, token_loop

GATES = ("g", "beta", "A_log", "dt_bias")


def leaves_of(call, dtype=None):
    """A new leaf for each floating-point tensor of a call."""
    return {
        name: value.detach().to(dtype or value.dtype).requires_grad_()
        for name, value in call.items()
        if torch.is_tensor(value) and value.is_floating_point()
    }


def weights_like(result):
    """An upstream gradient that depends on the shape alone, and that every dtype holds exactly."""
    count = torch.arange(result.numel(), device=result.device)
    return ((count * count % 251 - 125) / 64).view(result.shape).to(result.dtype)


def gradients(call, function=run, through=(0, 1), dtype=None):
    """By input name, the gradient of a weighted sum of the results whose indices are `through`."""
    leaves = leaves_of(call, dtype)
    results = function(**call | leaves)
    used = [results[index] for index in through]
    upstream = [weights_like(result) for result in used]
    found = torch.autograd.grad(used, list(leaves.values()), upstream, materialize_grads=True)
    return dict(zip(leaves, found, strict=True))


def check_gradients(call, through=(0, 1)):
    """Judges each gradient for each head, and those of the states for each sequence too."""
    actual = gradients(call, through=through)
    expected = gradients(call, token_loop, through, torch.float64)
    exact = all(gradient.dtype == torch.float32 for gradient in actual.values())
    for name, gradient in actual.items():
        limit = 2.5e-4 if exact else 0.02 if name in GATES else 0.008
        over = {4: (0, 1, 3), 3: (0, 1), 1: 0}[gradient.ndim]
        assert gradient.dtype == call[name].dtype
        assert_close(gradient, expected[name], limit, (2, 3) if name == "initial_state" else over)
    return actual


def assert_gradients_match(call, function, reference, limit, through):
    """Judges each of `function`'s gradients whole, against that of `reference` in float64."""
    expected = gradients(call, reference, through, torch.float64)
    for name, gradient in gradients(call, function, through).items():
        assert gradient.dtype == call[name].dtype
        assert_close(gradient, expected[name], limit, over=None)
