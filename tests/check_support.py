"""What the tests of `check` on many kinds of reference share."""

import torch

import ulprit

BF16, F16, F32, FP8 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn


def randn(*shape, dtype=BF16):
    return torch.randn(shape).to(dtype)


def verdict(kernel, reference, *args, **options):
    return ulprit.check(kernel, reference, args, raise_exception=False, diagnose=False, **options).verdict


def tells_apart(reference, honest, faulty, *args, **options):
    ulprit.check(honest, reference, args, **options)
    report = ulprit.check(faulty, reference, args, raise_exception=False, diagnose=False, **options)
    assert report.verdict == "bug", report
    return report


def in_float32(function):
    """The honest kernel that keeps every intermediate wide."""

    def kernel(*args):
        dtype = args[0].dtype
        result = function(*(a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in args))
        return torch.utils._pytree.tree_map(lambda y: y.to(dtype) if y.is_floating_point() else y, result)

    return kernel


def matrices(d, *shapes):
    return tuple(randn(*shape, dtype=d) for shape in shapes)
