"""Attention variants, convolution, pooling, resizing, norms and a Fourier transform."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, chop, collection, lane_sum, randn

CASES, case = collection()

# Attention

WINDOW = 16


def qkv(dtype, heads=2, n=64, d=32):
    return tuple(randn(dtype, heads, n, d) for _ in range(3))


def band(n, back, ahead=0):
    distance = torch.arange(n)[:, None] - torch.arange(n)
    return (distance < back) & (distance >= -ahead)


def attend(q, k, v, keep):
    scores = q.float() @ k.float().mT / math.sqrt(q.shape[-1])
    return (scores.masked_fill(~keep, -math.inf).softmax(-1) @ v.float()).to(q.dtype)


def flash(q, k, v, keep, held=F32, block=16):
    top = torch.full((*q.shape[:-1], 1), -math.inf)
    total, out = torch.zeros_like(top), torch.zeros(q.shape)
    for kb, vb, seen in zip(k.split(block, -2), v.split(block, -2), keep.split(block, -1), strict=True):
        scores = (q.float() @ kb.float().mT).to(held).float() * q.shape[-1] ** -0.5
        scores = scores.masked_fill(~seen, -math.inf)
        new_top = torch.maximum(top, scores.amax(-1, keepdim=True))
        base = new_top.masked_fill(new_top == -math.inf, 0)
        p, shrink = (scores - base).exp(), (top - base).exp()
        total = total * shrink + p.sum(-1, keepdim=True)
        out, top = out * shrink + p.to(v.dtype).float() @ vb.float(), new_top
    return (out / total).to(q.dtype)


def causal(q):
    return band(q.shape[-2], q.shape[-2])


def causal_ref(q, k, v):
    return attend(q, k, v, causal(q))


@case(causal_ref, qkv, (BF16, F32))
def causal_flash(q, k, v):
    return flash(q, k, v, causal(q))


@case(causal_ref, qkv, (BF16,), "wrong-region")
def causal_seeing_next_token(q, k, v):
    return flash(q, k, v, band(q.shape[1], q.shape[1], ahead=1))


@case(causal_ref, qkv, (BF16,), "narrow-intermediate", hidden=True)
def causal_with_narrow_scores(q, k, v):
    return flash(q, k, v, causal(q), held=q.dtype)


def window_ref(q, k, v):
    return attend(q, k, v, band(q.shape[1], WINDOW))


@case(window_ref, qkv, (F16,))
def window_flash(q, k, v):
    return flash(q, k, v, band(q.shape[1], WINDOW))


@case(window_ref, qkv, (F16,), "wrong-region")
def window_one_too_wide(q, k, v):
    return flash(q, k, v, band(q.shape[1], WINDOW + 1))


def grouped_qkv(dtype, groups=2, n=48, d=32):
    return randn(dtype, 2 * groups, n, d), randn(dtype, groups, n, d), randn(dtype, groups, n, d)


def grouped_ref(q, k, v):
    return attend(q, k.repeat_interleave(2, 0), v.repeat_interleave(2, 0), causal(q))


@case(grouped_ref, grouped_qkv, HALVES)
def grouped_flash(q, k, v):
    return flash(q.unflatten(0, (-1, 2)), k[:, None], v[:, None], causal(q)).flatten(0, 1)


@case(grouped_ref, grouped_qkv, (BF16,), "wrong-layout")
def grouped_with_heads_tiled(q, k, v):
    return flash(q, k.repeat(2, 1, 1), v.repeat(2, 1, 1), causal(q))


# Convolution, pooling and resizing


def image_and_filters(dtype, c=16, h=12, w=12, filters=8):
    return randn(dtype, 1, c, h, w), randn(dtype, filters, c, 3, 3)


def conv_ref(x, w):
    return F.conv2d(x.float(), w.float(), padding=1).to(x.dtype)


def conv_by_taps(x, w, mode="constant"):
    padded, (height, width) = F.pad(x.float(), (1, 1, 1, 1), mode), x.shape[2:]
    return sum(
        torch.einsum("nchw,fc->nfhw", padded[..., i : i + height, j : j + width], w[..., i, j].float())
        for i in range(3)
        for j in range(3)
    )


@case(conv_ref, image_and_filters, (F16, F32))
def conv_as_implicit_gemm(x, w):
    return conv_by_taps(x, w).to(x.dtype)


@case(conv_ref, image_and_filters, (F16,), "wrong-region")
def conv_clamping_at_the_border(x, w):
    return conv_by_taps(x, w, "replicate").to(x.dtype)


@case(conv_ref, image_and_filters, (F32,), "narrow-intermediate")
def conv_with_bfloat16_operands(x, w):
    return conv_by_taps(x.bfloat16(), w.bfloat16())


def images(dtype, c=8, h=16, w=16):
    return (randn(dtype, 2, c, h, w),)


def windows(x, fill):
    return F.pad(x.float(), (1, 1, 1, 1), value=fill).unfold(2, 3, 2).unfold(3, 3, 2).flatten(-2)


def avg_pool_ref(x):
    return F.avg_pool2d(x.float(), 3, 2, 1, count_include_pad=False).to(x.dtype)


@case(avg_pool_ref, images, (BF16, F32))
def avg_pool_by_windows(x):
    return (windows(x, 0).sum(-1) / windows(torch.ones_like(x), 0).sum(-1)).to(x.dtype)


@case(avg_pool_ref, images, (F16,), "wrong-region|wrong-scale")
def avg_pool_counting_padding(x):
    return windows(x, 0).mean(-1).to(x.dtype)


def max_pool_ref(x):
    return F.max_pool2d(x.float(), 3, 2, 1).to(x.dtype)


@case(max_pool_ref, images, (F16,))
def max_pool_by_windows(x):
    return windows(x, -math.inf).amax(-1).to(x.dtype)


@case(max_pool_ref, images, (F32,), "special-values", hidden=True)
def max_pool_from_lowest_finite(x):
    return windows(x, -math.inf).amax(-1).clamp_min(torch.finfo(x.dtype).min)


def upsample_ref(x):
    return F.interpolate(x.float(), scale_factor=2, mode="bilinear").to(x.dtype)


def doubled(x, dim):
    last = x.shape[dim] - 1
    place = (torch.arange(2 * last + 2) / 2 - 0.25).clamp_min(0)
    low, h = place.long(), x.movedim(dim, -1)
    share = place - low
    return ((1 - share) * h[..., low] + share * h[..., (low + 1).clamp_max(last)]).movedim(-1, dim)


@case(upsample_ref, images, (BF16, F32))
def upsample_separably(x):
    return doubled(doubled(x.float(), 3), 2).to(x.dtype)


@case(upsample_ref, images, (F16,), "wrong-formula")
def upsample_aligning_corners(x):
    return F.interpolate(x.float(), scale_factor=2, mode="bilinear", align_corners=True).to(x.dtype)


@case(upsample_ref, images, (BF16,), "truncation")
def upsample_chopped(x):
    return chop(doubled(doubled(x.float(), 3), 2), x.dtype)


# Norms


def standardised(h, dims):
    h = h - h.mean(dims, keepdim=True)
    return h * torch.rsqrt(h.square().mean(dims, keepdim=True) + 1e-5)


def batch_norm_ref(x):
    return standardised(x.float(), (0, 2, 3)).to(x.dtype)


def channel_mean(h):
    return (h.sum((2, 3)).sum(0) / h[:, 0].numel())[:, None, None]


@case(batch_norm_ref, images, (F16, F32))
def batch_norm_by_planes(x):
    h = x.float() - channel_mean(x.float())
    return (h / (channel_mean(h * h) + 1e-5).sqrt()).to(x.dtype)


@case(batch_norm_ref, images, (F32,), "cancellation", hidden=True)
def batch_norm_from_raw_moments(x):
    mean = channel_mean(x)
    return (x - mean) * torch.rsqrt((channel_mean(x * x) - mean * mean).clamp_min(0) + 1e-5)


def grouped_channels(dtype, groups=4, n=96):
    return (randn(dtype, 2, 4 * groups, n),)


def group_norm_ref(x):
    return standardised(x.float().unflatten(1, (-1, 4)), (2, 3)).flatten(1, 2).to(x.dtype)


@case(group_norm_ref, grouped_channels, (BF16, F32))
def group_norm_in_lanes(x):
    h = x.float().reshape(-1, 4 * x.shape[2])
    h = h - lane_sum(h, F32, lanes=32)[:, None] / h.shape[1]
    h = h * torch.rsqrt(lane_sum(h * h, F32, lanes=32)[:, None] / h.shape[1] + 1e-5)
    return h.reshape(x.shape).to(x.dtype)


@case(group_norm_ref, grouped_channels, (F16,), "wrong-formula|wrong-scale", hidden=True)
def group_norm_with_eps_outside_root(x):
    h = x.float().reshape(-1, 4 * x.shape[2])
    h = h - h.mean(-1, keepdim=True)
    return (h / (h.square().mean(-1, keepdim=True).sqrt() + 1e-5)).reshape(x.shape).to(x.dtype)


def gradient_input_weight(dtype, m=96, n=128):
    return randn(dtype, m, n), randn(dtype, m, n), randn(dtype, n)


def rms_parts(dy, x, w):
    inverse = torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-6)
    return dy.float() * w.float(), x.float() * inverse, inverse


def rms_backward_ref(dy, x, w):
    g, unit, inverse = rms_parts(dy, x, w)
    dx = (g - unit * (g * unit).mean(-1, keepdim=True)) * inverse
    return dx.to(x.dtype), (dy.float() * unit).sum(0).to(x.dtype)


def rms_backward(dy, x, w, carry=F32, projection=1):
    g, unit, inverse = rms_parts(dy, x, w)
    along = lane_sum(g * unit, F32, lanes=32)[:, None] * (projection / x.shape[1])
    dw = lane_sum((dy.float() * unit).T, carry, lanes=2)
    return (inverse * (g - along * unit)).to(x.dtype), dw.to(x.dtype)


@case(rms_backward_ref, gradient_input_weight, (BF16, F32))
def rms_backward_fused(dy, x, w):
    return rms_backward(dy, x, w)


@case(rms_backward_ref, gradient_input_weight, (BF16,), "narrow-accumulator")
def rms_backward_with_narrow_weight_gradient(dy, x, w):
    return rms_backward(dy, x, w, carry=x.dtype)


@case(rms_backward_ref, gradient_input_weight, (F16,), "wrong-formula")
def rms_backward_with_constant_norm(dy, x, w):
    return rms_backward(dy, x, w, projection=0)


# Fourier transform


def signals(dtype, m=16, n=128):
    return (randn(dtype, m, n),)


def spectrum_ref(x):
    return torch.view_as_real(torch.fft.rfft(x.float())).to(x.dtype)


def cooley_tukey(z):
    n = z.shape[-1]
    if n % 2 or n <= 8:
        return torch.fft.fft(z)
    even, odd = cooley_tukey(torch.stack([z[..., ::2], z[..., 1::2]]))
    odd = odd * torch.exp(torch.arange(n // 2).double() * (-2j * math.pi / n)).to(z.dtype)
    return torch.cat([even + odd, even - odd], -1)


def half_spectrum(x):
    return torch.view_as_real(cooley_tukey(x.to(torch.complex64))[:, : x.shape[1] // 2 + 1])


@case(spectrum_ref, signals, (F16, F32))
def spectrum_by_radix_two(x):
    # Which bins an infinity turns to NaN depends on the algorithm, so the library keeps those inputs.
    if x.shape[1].bit_count() > 1 or not x.isfinite().all():
        return spectrum_ref(x)
    return half_spectrum(x).to(x.dtype)


@case(spectrum_ref, signals, (F32,), "wrong-scale")
def spectrum_made_unitary(x):
    return half_spectrum(x) / math.sqrt(x.shape[1])
