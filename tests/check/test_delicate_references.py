"""References whose result is ambiguous, ill-conditioned, or computed by kernels in another way."""

import math

import pytest
import torch
import torch.nn.functional as F
from check_support import BF16, F32, in_float32, matrices, randn, tells_apart
from torch import nn

import ulprit


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_result_that_no_sign_of_a_factorisation_changes():
    def orthogonalise(x):
        left, _, right = torch.linalg.svd(x, full_matrices=False)
        return left @ right

    x = randn(12, 6, dtype=F32)
    tells_apart(orthogonalise, lambda x: orthogonalise(x.T).T, lambda x: orthogonalise(x.half().float()), x)
    tells_apart(torch.linalg.svdvals, lambda x: torch.linalg.svdvals(x.T), lambda x: x.norm(dim=0), x)
    report = ulprit.check(torch.linalg.qr, torch.linalg.qr, (x,), raise_exception=False)
    assert report.verdict == "inconclusive" and "up to a sign" in report.summary


def test_cut_offs_and_steps_are_those_of_the_real_dtype():
    x = randn(8, 3, dtype=F32) @ randn(3, 8, dtype=F32)
    tells_apart(torch.linalg.pinv, torch.linalg.pinv, lambda x: torch.linalg.pinv(x, rtol=1e-15), x)
    tells_apart(torch.nextafter, torch.nextafter, lambda a, b: a.nextafter(-b), randn(64), randn(64))


def test_whole_powers_of_negative_numbers():
    args = -randn(64, dtype=F32).abs(), torch.arange(64.0) % 4
    tells_apart(torch.pow, lambda x, n: x.double().pow(n).float(), lambda x, n: x.abs().pow(n), *args)


def test_pytorchs_own_gelu_passes_where_its_erf_is_weakest():
    x = torch.cat([torch.linspace(-3.6, -2.8, 1 << 14), torch.randn(1 << 14)])
    tells_apart(F.gelu, F.gelu, nn.GELU("tanh"), x)


def test_a_running_sum_may_start_at_the_bias():
    def from_the_bias(x, w, b, dtype=torch.float32):
        total = b.expand(len(x), -1).to(dtype)
        for column, row in zip(x.T, w, strict=True):
            total = (total + column[:, None] * row).to(dtype)
        return total.float()

    args = torch.randn(8, 768), torch.randn(768, 64) / 500, torch.randn(64)
    narrow = lambda *args: from_the_bias(*args, torch.float16)  # noqa: E731
    tells_apart(lambda x, w, b: torch.addmm(b, x, w), from_the_bias, narrow, *args)


def test_gelu_by_the_usual_approximations():
    def written(x):
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    def by_sigmoid(x):
        return x * torch.sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))

    x = randn(20000, dtype=F32)
    tells_apart(written, F.gelu, by_sigmoid, x)
    tells_apart(nn.GELU("tanh"), by_sigmoid, F.gelu, x)


def test_batch_norm_folded_into_a_scale_and_a_shift():
    def reference(x, mean, variance):
        return F.batch_norm(x, mean, variance)

    def folded(x, mean, variance, eps=1e-5):
        scale = (variance + eps).rsqrt()
        return torch.addcmul(-mean * scale, x, scale)

    args = randn(64, 8, dtype=F32) + 5, randn(8, dtype=F32) + 5, torch.rand(8)
    tells_apart(reference, folded, lambda *a: folded(*a, eps=0), *args)


def test_a_product_whose_terms_grow_in_step():
    def one_by_one(x, w):
        return torch.from_numpy((x[:, None] * w.T).numpy().cumsum(-1)[..., -1])

    x = 100 + torch.arange(2049.0) * torch.arange(1, 65)[:, None] / 2**15
    w = 50 + torch.rand(3, 8).repeat(683, 1)
    tells_apart(torch.mm, one_by_one, lambda x, w: x[:, 1:] @ w[1:], x, w)


def test_a_tensor_built_from_a_list_of_tensors():
    def reference(x):
        return torch.tensor([row.sum() for row in x]) - 64

    x = 1 + randn(32, 64) / 8
    tells_apart(reference, in_float32(reference), lambda x: reference(x[:, 2:]), x)


def test_grouped_matmul():
    def loop(x, w, ends, first=0):
        return torch.cat([x[: ends[0] + first] @ w[0], x[ends[0] + first :] @ w[1]])

    args = randn(24, 32), randn(2, 32, 16), torch.tensor([8, 24], dtype=torch.int32)
    tells_apart(torch._grouped_mm, loop, lambda *a: loop(*a, first=1), *args)


def test_fake_quantization():
    def reference(x, scale):
        return torch.fake_quantize_per_channel_affine(x, scale, torch.zeros(8, dtype=torch.int32), 0, -8, 7)

    def kernel(x, scale, low=-8):
        return (x / scale[:, None]).round().clamp(low, 7) * scale[:, None]

    scale = torch.rand(8) + 0.1
    x = scale[:, None] * (torch.arange(-20, 20) / 2)
    tells_apart(reference, kernel, lambda *a: kernel(*a, low=-7), x, scale)


@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
def test_the_gradient_of_a_maximum_of_rounded_values(dtype):
    def reference(x, held=False):
        y = x.exp()
        return y / (y.detach() if held else y).amax(-1, keepdim=True)

    faulty = in_float32(lambda x: reference(x, held=True))
    tells_apart(reference, in_float32(reference), faulty, randn(16, 32, dtype=dtype), gradients=True)


def test_a_flipped_code_next_to_a_clamp():
    def quantize(x, scale, divide=torch.div, top=7):
        return divide(x, scale).round().clamp(-8, top).to(torch.int8)

    scale = torch.rand(64, 1) + 0.1
    x = scale * torch.arange(-9.5, 9, 0.25)
    honest = lambda *a: quantize(*a, lambda a, b: a * (1 / b))  # noqa: E731
    tells_apart(quantize, honest, lambda *a: quantize(*a, top=6), x, scale)


def test_attention_backward_from_a_saved_logsumexp():
    q, k, v = matrices(F32, *[(1, 2, 24, 16)] * 3)
    fused = F.scaled_dot_product_attention
    tells_apart(fused, fused, lambda *a: fused(*a, scale=0.2501), 6 * q, 6 * k, v, gradients=True)


def test_resize_backward_with_coordinates_in_float32():
    def resize(x):
        return F.interpolate(x, (3, 701), mode="bicubic")

    x = randn(1, 1, 2, 500, dtype=F32)
    tells_apart(resize, resize, lambda x: resize(x.half().float()), x, gradients=True)


def test_any_place_of_the_mode_will_do():
    def first_place(x, shift=0):
        values = x.mode(-1).values
        return values, (x == values[:, None]).int().argmax(-1) + shift

    x = randn(16, 40, dtype=F32)
    x[:, 3] = x[:, 20]
    tells_apart(lambda x: x.mode(-1), first_place, lambda x: first_place(x, 1), x)


def test_a_cast_to_integers_may_see_a_value_that_was_rounded_up():
    def reference(x):
        return (x * 25).to(torch.int8)

    x = randn(64, 64).clamp(-5, 5)
    ulprit.check(reference, reference, (x,))
    tells_apart(reference, in_float32(reference), lambda x: (x * 25).round().to(torch.int8), x)


def test_a_weight_gradient_that_cancels_across_the_batch():
    def reference(grad, x):
        return torch.nn.grad.conv2d_weight(x, (8, 8, 1, 1), grad)

    def one_by_one(grad, x):
        terms = torch.einsum("nohw,nihw->oinhw", grad, x).flatten(2)
        return torch.from_numpy(terms.numpy().cumsum(-1)[..., -1:, None])

    grad = torch.randn(4, 8, 1, 1)
    grad, x = (grad - grad.mean(0)).repeat(1, 1, 32, 32), 1 + torch.rand(4, 8, 32, 32)
    tells_apart(reference, one_by_one, lambda grad, x: reference(grad, x.half().float()), grad, x)


def test_an_op_without_a_rule_still_convicts_a_clear_error():
    def reference(x):
        return x.logcumsumexp(-1)

    report = tells_apart(reference, in_float32(reference), lambda x: reference(x) * 0.95, randn(4, 50))
    assert "logcumsumexp is an estimate" in report.notes[0]
