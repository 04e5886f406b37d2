"""Activations, a quantiser and vision ops."""

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, collection, randn

CASES, case = collection()


def values(dtype, m=32, n=256):
    return (randn(dtype, m, n),)


def log_sigmoid_ref(x):
    return F.logsigmoid(x.float()).to(x.dtype)


@case(log_sigmoid_ref, values, (F16, F32))
def log_sigmoid_by_log1p(x):
    return (x.float().clamp_max(0) - torch.log1p(torch.exp(-x.float().abs()))).to(x.dtype)


@case(log_sigmoid_ref, values, (BF16,), "cancellation", hidden=True)
def log_sigmoid_by_plain_log(x):
    return (x.float().clamp_max(0) - torch.log(1 + torch.exp(-x.float().abs()))).to(x.dtype)


@case(log_sigmoid_ref, values, (F32,), "underflow", hidden=True)
def log_sigmoid_through_probability(x):
    e = torch.exp(-x.abs())
    return torch.where(x < 0, torch.log(e / (1 + e)), -torch.log1p(e))


def elu_ref(x):
    return torch.where(x > 0, x.float(), x.float().expm1()).to(x.dtype)


@case(elu_ref, values, (BF16, F32))
def elu_without_branches(x):
    return (x.float().clamp_min(0) + x.float().clamp_max(0).expm1()).to(x.dtype)


@case(elu_ref, values, (F16,), "cancellation|narrow-intermediate")
def elu_subtracting_in_half(x):
    return torch.where(x > 0, x, x.exp() - 1)


@case(elu_ref, values, (BF16,), "overflow", hidden=True)
def elu_blending_both_branches(x):
    return ((x > 0) * x.float().clamp_min(0) + (x <= 0) * x.float().expm1()).to(x.dtype)


def squared_relu_ref(x):
    return F.relu(x.float()).square().to(x.dtype)


@case(squared_relu_ref, values, HALVES)
def squared_relu_in_place(x):
    h = x.clamp_min(0)
    return h.mul_(h)


@case(squared_relu_ref, values, (BF16,), "special-values", hidden=True)
def squared_relu_swallowing_nan(x):
    return torch.fmax(x, x.new_zeros(())).square()


@case(squared_relu_ref, values, (F16,), "underflow")
def squared_relu_flushing_subnormals(x):
    out = squared_relu_ref(x)
    return out.masked_fill(out < torch.finfo(x.dtype).smallest_normal, 0)


def low_and_range(x):
    low, high = x.float().aminmax(dim=-1, keepdim=True)
    return low, (high - low).clamp_min(1e-8)


def uint8_ref(x):
    low, span = low_and_range(x)
    return ((x.float() - low) / (span / 255)).round().clamp(0, 255).to(torch.uint8)


def levels(x):
    low, span = low_and_range(x)
    return ((x.float() - low) * (255 / span)).clamp(0, 255)


@case(uint8_ref, values, HALVES)
def uint8_by_reciprocal(x):
    return levels(x).round().to(torch.uint8)


@case(uint8_ref, values, (F16,), "truncation")
def uint8_by_plain_cast(x):
    return levels(x).to(torch.uint8)


def boxes(dtype, m=48, n=32):
    """Each box is a corner and a size, in pixels."""
    return tuple((torch.rand(count, 4) * torch.tensor([200, 200, 400, 400])).to(dtype) for count in (m, n))


def shared_sides(a, b):
    a, b = a.float()[:, None], b.float()
    end = torch.minimum(a[..., :2] + a[..., 2:].abs(), b[..., :2] + b[..., 2:].abs())
    return (end - torch.maximum(a[..., :2], b[..., :2])).clamp_min(0)


def area(box):
    return (box[:, 2].float() * box[:, 3].float()).abs()


def overlap_ref(a, b):
    shared = shared_sides(a, b).prod(-1)
    return (shared / (area(a)[:, None] + area(b) - shared).clamp_min(1e-6)).to(a.dtype)


def overlap(a, b, held):
    width, height = shared_sides(a, b).unbind(-1)
    union = (area(b) + area(a)[:, None]).to(held) - width * height
    return (width * height * union.clamp_min(1e-6).reciprocal()).to(a.dtype)


@case(overlap_ref, boxes, (F16, F32))
def overlap_by_reciprocal(a, b):
    return overlap(a, b, F32)


@case(overlap_ref, boxes, (F16,), "overflow")
def overlap_with_areas_in_half(a, b):
    return overlap(a, b, F16)


def feature_maps(dtype, c=4, h=8, w=12):
    return (randn(dtype, 2, 4 * c, h, w),)


def shuffle_ref(x):
    return F.pixel_shuffle(x, 2)


def depth_to_space(blocks):
    return blocks.permute(0, 1, 4, 2, 5, 3).flatten(4).flatten(2, 3)


@case(shuffle_ref, feature_maps, (F16,))
def shuffle_by_permuting(x):
    return depth_to_space(x.unflatten(1, (-1, 2, 2)))


@case(shuffle_ref, feature_maps, (F32,), "wrong-layout")
def shuffle_with_depth_first(x):
    return depth_to_space(x.unflatten(1, (2, 2, -1)).movedim(3, 1))
