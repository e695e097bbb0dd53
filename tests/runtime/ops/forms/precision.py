"""Holds a function and its gradients against a plain one in double precision."""

import torch

from tests.runtime.ops.forms.one_node import floats


def tensors(*shapes):
    return [torch.from_numpy(floats(*shape, seed=seed)) for seed, shape in enumerate(shapes)]


def with_gradients(function, wanted=(True, True, True)):
    def step(*inputs):
        leaves = [each.detach().requires_grad_(wants) for each, wants in zip(inputs, wanted, strict=False)]
        y = function(*leaves)
        slope = torch.arange(y.numel()).reshape(y.shape) * 7 % 11 - 5
        return y, *torch.autograd.grad((y * slope).sum(), [each for each in leaves if each.requires_grad])

    return step


def assert_near(found, expected, share=2e-5):
    for ours, theirs in zip(found, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, rtol=0, atol=share * theirs.abs().max().item())


def assert_same_function(ours, plain, inputs, wanted=(True, True, True), share=2e-5):
    expected = with_gradients(plain, wanted)(*(each.double() for each in inputs))
    assert_near(with_gradients(ours, wanted)(*inputs), expected, share)
