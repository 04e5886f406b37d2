"""A tensor subclass inside a reference is followed through the plain ops that it makes."""

import pytest
import torch

import ulprit


class Int8Weight(torch.Tensor):
    """Shaped like torchao's: a wrapper with no memory, around codes and scales."""

    def __new__(cls, codes, scales):
        self = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scales.dtype)
        self.codes, self.scales = codes, scales
        return self

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.t.default:
            return cls(args[0].codes.t(), args[0].scales.t())
        plain = [x.codes * x.scales if isinstance(x, cls) else x for x in args]
        return op(*plain, **(kwargs or {}))


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_quantised_weight(made_inside):
    torch.manual_seed(0)
    codes, scales = torch.randint(-127, 128, (16, 64), dtype=torch.int8), torch.rand(16, 1) / 64
    weight = Int8Weight(codes, scales)

    def reference(x, scales):
        return torch.nn.functional.linear(x, Int8Weight(codes, scales) if made_inside else weight)

    args = torch.randn(8, 64), scales
    assert ulprit.check(lambda x, s: x @ codes.T.float() * s.T, reference, args).ok
    with pytest.raises(ulprit.CheckError, match="bug"):
        ulprit.check(lambda x, s: x @ codes.T.float() * s.flip(0).T, reference, args)
