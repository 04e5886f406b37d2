"""Real library operations as kernels: faults live in PyTorch 2.13.0 (CPU) and NumPy 2.4,
sound operations, and differences that were reported as failures but are only rounding.

"Fault" means: outside the default contract. Some are known and accepted upstream.
"""

import torch
import torch.nn.functional as F

from .cases import ALL, BF16, F16, F32, HALVES, collection, randn, rows
from .kernels import matrices, softplus_ref

CASES, case = collection()


def tall(dtype, m=256, n=64):
    return (randn(dtype, m, n),)


def column_sum_ref(x):
    return x.float().sum(0).to(x.dtype)


def row_zero(x, dtype=torch.long):
    return torch.zeros(len(x), dtype=dtype)


@case(column_sum_ref, tall)
def torch_sum(x):
    return x.sum(0)


@case(column_sum_ref, tall, HALVES, "narrow-accumulator")
def torch_index_add_with_int32(x):
    return x.new_zeros(1, x.shape[1]).index_add(0, row_zero(x, torch.int32), x)[0]


@case(column_sum_ref, tall, HALVES, "narrow-accumulator")
def torch_embedding_backward(grad):
    with torch.enable_grad():
        table = grad.new_zeros(1, grad.shape[1]).requires_grad_()
        return torch.autograd.grad(F.embedding(row_zero(grad), table), table, grad)[0][0]


@case(column_sum_ref, tall, (F16,), "narrow-accumulator")
def numpy_sum_over_rows(x):
    return torch.from_numpy(x.numpy().sum(0))


def vocabulary(dtype, m=2, n=151936):
    return (randn(dtype, m, n),)


def log_softmax_ref(x):
    return x.float().log_softmax(-1).to(x.dtype)


@case(log_softmax_ref, vocabulary, (F16,), "overflow", hidden=True)
def torch_log_softmax(x):
    return x.log_softmax(-1)


def normalize_ref(x):
    return F.normalize(x.float(), dim=-1).to(x.dtype)


@case(normalize_ref, rows, (F16,), "underflow|special-values|overflow", hidden=True)
def torch_normalize(x):
    return F.normalize(x, dim=-1)


def images(dtype, c=32, h=16, w=16):
    return (randn(dtype, 2, c, h, w),)


def group_norm_ref(x):
    h = x.float() - x.float().mean((1, 2, 3), keepdim=True)
    return (h * torch.rsqrt(h.pow(2).mean((1, 2, 3), keepdim=True) + 1e-5)).to(x.dtype)


@case(group_norm_ref, images, (F32,), "cancellation", hidden=True)
def torch_group_norm_channels_last(x):
    return F.group_norm(x.contiguous(memory_format=torch.channels_last), 1)


@case(softplus_ref, rows, (BF16,), "cancellation|narrow-intermediate")
def torch_bce_with_logits(x):
    return F.binary_cross_entropy_with_logits(x, torch.zeros_like(x), reduction="none")


def variance_ref(x):
    h = x.float() - x.float().mean(-1, keepdim=True)
    return h.pow(2).mean(-1).to(x.dtype)


@case(variance_ref, rows, ALL)
def torch_var(x):
    return x.var(-1, correction=0)


@case(torch.matmul, matrices, (F32,))
def torch_matmul_row_by_row(a, b):
    return torch.stack([row @ b for row in a])


def triple(dtype, m=32, n=1024):
    return tuple(randn(dtype, m, n) for _ in range(3))


@case(lambda a, b, c: a + b + c, triple, HALVES)
def add_fused_and_more_exact(a, b, c):
    return (a.float() + b + c).to(a.dtype)


def normed(x):
    return x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6) * 2


@case(lambda x: normed(x).to(x.dtype).to(torch.float8_e4m3fn), rows, HALVES)
def norm_and_fp8_fused(x):
    return normed(x).to(torch.float8_e4m3fn)
