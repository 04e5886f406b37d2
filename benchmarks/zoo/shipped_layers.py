"""Layers as engines compute them: with folded weights, across ranks, and in packed 16-bit arithmetic."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, collection, dot, randn, wide

CASES, case = collection()


def weight(dtype, k, n):
    return (torch.randn(k, n) / k**0.5).to(dtype)


def gain(dtype, n):
    return (1 + 0.1 * torch.randn(n)).to(dtype)


def matrices(dtype, m=16, k=256, n=32):
    return randn(dtype, m, k), weight(dtype, k, n)


product_ref = wide(lambda x, w: x @ w)


@case(product_ref, matrices, HALVES)
def row_parallel_linear_with_tree_reduce(x, w):
    parts = [dot(a, b).to(x.dtype) for a, b in zip(x.tensor_split(8, 1), w.tensor_split(8), strict=True)]
    while len(parts) > 1:
        parts = [a + b for a, b in zip(parts[::2], parts[1::2], strict=True)]
    return parts[0]


@case(product_ref, matrices, (F16,))
def stream_k_with_half_atomics(x, w):
    return sum(dot(a, b).to(x.dtype) for a, b in zip(x.tensor_split(3, 1), w.tensor_split(3), strict=True))


@case(product_ref, matrices, (BF16,))
def smoothed_linear(x, w):
    migrated = 1.37 ** (torch.arange(len(w)) % 5 - 2.0)
    return dot((x / migrated).to(x.dtype), (w * migrated[:, None]).to(x.dtype)).to(x.dtype)


def adapted(dtype, m=8, k=128, n=32, rank=8):
    return *matrices(dtype, m, k, n), weight(dtype, k, rank), weight(dtype, rank, n)


lora_ref = wide(lambda x, w, a, b: x @ w + (x @ a) @ b * 0.5)


@case(lora_ref, adapted, HALVES)
def lora_merged_into_the_weight(x, w, a, b):
    return dot(x, (w + dot(a, b) * 0.5).to(x.dtype)).to(x.dtype)


@case(lora_ref, adapted, (BF16,))
def lora_shrink_and_expand(x, w, a, b):
    return dot(x, w).to(x.dtype) + dot((dot(x, a) * 0.5).to(x.dtype), b).to(x.dtype)


def grouped_codes(dtype, m=4, groups=4, n=32):
    codes, zeros = (torch.randint(0, 16, (groups, rows, n), dtype=torch.uint8) for rows in (32, 1))
    return randn(dtype, m, 32 * groups), codes, zeros, (0.01 + 0.02 * torch.rand(groups, 1, n)).to(dtype)


@wide
def int4_ref(x, codes, zeros, scales):
    return x @ ((codes.float() - zeros.float()) * scales).flatten(0, 1)


@case(int4_ref, grouped_codes, (F16,))
def int4_with_a_scaled_zero_point(x, codes, zeros, scales):
    offsets = -zeros.to(x.dtype) * scales
    return dot(x, (codes.float() * scales + offsets).to(x.dtype).flatten(0, 1)).to(x.dtype)


def normalised_image(dtype, cin=8, cout=8, size=8):
    filters = (torch.randn(cout, cin, 3, 3) / (9 * cin) ** 0.5).to(dtype)
    statistics = randn(dtype, cout), (torch.rand(cout) + 0.5).to(dtype), gain(dtype, cout), randn(dtype, cout)
    return randn(dtype, 2, cin, size, size), filters, *statistics


@wide
def convolution_norm_ref(x, filters, mean, variance, gamma, beta):
    return F.relu(F.batch_norm(F.conv2d(x, filters, padding=1), mean, variance, gamma, beta))


@case(convolution_norm_ref, normalised_image, (F16, F32))
def batch_norm_folded_into_convolution(x, filters, mean, variance, gamma, beta):
    scale = gamma * (variance.float() + 1e-5).rsqrt()
    folded, bias = (filters * scale[:, None, None, None]).to(x.dtype), (beta - mean * scale).to(x.dtype)
    return F.relu(F.conv2d(x.float(), folded.float(), bias.float(), padding=1)).to(x.dtype)


def blocks(dtype, m=16):
    return (randn(dtype, m, 128),)


@wide
def hadamard_ref(x):
    matrix = torch.ones(1, 1)
    while len(matrix) < x.shape[-1]:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return x @ matrix / math.sqrt(len(matrix))


@case(hadamard_ref, blocks, (BF16, F32))
def hadamard_by_butterflies(x):
    y, width = x, 1
    while width < x.shape[-1]:
        a, b = y.reshape(len(x), -1, 2, width).unbind(2)
        y, width = torch.stack([a + b, a - b], 2), 2 * width
    return y.reshape(x.shape) / math.sqrt(x.shape[-1])


def weighted_rows(dtype, m=16, n=256):
    return randn(dtype, m, n), (0.2 * torch.randn(n)).to(dtype)


def inverse_rms(x):
    return (x.float().square().mean(-1, keepdim=True) + 1e-6).rsqrt()


@case(wide(lambda x, w: x * inverse_rms(x) * (1 + w)), weighted_rows, (BF16,))
def rms_norm_with_the_one_in_its_weight(x, w):
    return (x * inverse_rms(x)).to(x.dtype) * (1 + w)


def norm_gradients(dtype, m=32, n=128):
    return randn(dtype, m, n), gain(dtype, n), randn(dtype, m, n)


def rms_backward(unit, scale, w, dy):
    inner = dy * w
    return (inner - unit * (inner * unit).mean(-1, keepdim=True)) * scale, (dy * unit).sum(0)


@case(wide(lambda x, w, dy: rms_backward(x * inverse_rms(x), inverse_rms(x), w, dy)), norm_gradients, (BF16,))
def rms_backward_from_the_stored_rows(x, w, dy):
    unit = (x * inverse_rms(x)).to(x.dtype).float()
    return tuple(y.to(x.dtype) for y in rms_backward(unit, inverse_rms(x), w.float(), dy.float()))


def normalised_linear(dtype, m=8, k=128, n=32):
    return randn(dtype, m, k), gain(dtype, k), weight(dtype, k, n)


@case(wide(lambda x, g, w: F.layer_norm(x, g.shape, g) @ w), normalised_linear, (BF16, F32))
def layer_norm_after_the_product(x, g, w):
    folded, (variance, mean) = g[:, None] * w, torch.var_mean(x.float(), -1, correction=0, keepdim=True)
    return ((dot(x, folded) - mean * folded.float().sum(0)) * (variance + 1e-5).rsqrt()).to(x.dtype)


def gate_and_up(dtype, m=16, n=256):
    return randn(dtype, m, n), randn(dtype, m, n)


@case(wide(lambda gate, up: F.silu(gate) * up), gate_and_up, HALVES)
def swiglu_in_packed_arithmetic(gate, up):
    return gate * gate.sigmoid() * up


def swiglu_gradients(dtype, m=16, n=256):
    return *gate_and_up(dtype, m, n), randn(dtype, m, n)


@wide
def swiglu_backward_ref(gate, up, dy):
    s = gate.sigmoid()
    return dy * up * s * (1 + gate * (1 - s)), dy * gate * s


@case(swiglu_backward_ref, swiglu_gradients, (BF16,))
def swiglu_backward_with_stored_activation(gate, up, dy):
    s = gate.float().sigmoid()
    activation = (gate * s).to(gate.dtype)
    return ((dy * up) * (activation * (1 - s) + s)).to(gate.dtype), dy * activation


def logits(dtype, m=16, n=256):
    return ((3 * torch.randn(m, n)).to(dtype),)


@case(wide(lambda x: x.softmax(-1)), logits, HALVES)
def softmax_with_stored_exponentials(x):
    stored = (x.float() - x.amax(-1, keepdim=True)).exp().to(x.dtype)
    return (stored / stored.float().sum(-1, keepdim=True)).to(x.dtype)


@case(wide(lambda x: x.log_softmax(-1)), logits, (F32,))
def log_softmax_across_vocabulary_shards(x):
    return x - torch.stack([shard.logsumexp(-1) for shard in x.chunk(4, -1)], -1).logsumexp(-1, True)


@case(wide(lambda x: x.cumsum(-1)), logits, (BF16,))
def cumsum_by_triangular_products(x):
    tiles = F.pad(x, (0, -x.shape[-1] % 16)).unflatten(-1, (-1, 16))
    inside = dot(tiles, torch.ones(16, 16).triu())
    before = F.pad(inside[..., -1].cumsum(-1), (1, -1))
    return (inside.to(x.dtype) + before[..., None]).flatten(-2)[:, : x.shape[-1]].to(x.dtype)


def embeddings(dtype, m=16, d=128):
    return randn(dtype, m, d), randn(dtype, 2 * m, d)


@case(wide(lambda a, b: F.cosine_similarity(a[:, None], b, dim=-1, eps=1e-6)), embeddings, HALVES)
def cosine_of_stored_unit_vectors(a, b):
    units = [F.normalize(x.float(), dim=-1, eps=1e-6).to(a.dtype) for x in (a, b)]
    return dot(units[0], units[1].T).to(a.dtype)


def picture(dtype, size=16):
    return (randn(dtype, 1, 4, size, size),)


@case(wide(lambda x: F.interpolate(x, scale_factor=2, mode="bicubic")), picture, (F16,))
def bicubic_in_two_passes(x):
    across = F.interpolate(x.float(), scale_factor=(1, 2), mode="bicubic").to(x.dtype)
    return F.interpolate(across.float(), scale_factor=(2, 1), mode="bicubic").to(x.dtype)


def experts(dtype, m=8, d=32, hidden=64):
    up, down = (
        torch.stack([weight(dtype, *shape) for _ in range(4)]) for shape in ((d, hidden), (hidden, d))
    )
    return randn(dtype, m, d), up, down, randn(dtype, 4, m, 1)


@case(wide(lambda x, up, down, s: (F.silu(x @ up) @ down * s.softmax(0)).sum(0)), experts, (BF16,))
def experts_weighted_before_the_second_product(x, up, down, scores):
    hidden = F.silu(dot(x, up).to(x.dtype)) * scores.softmax(0)
    return sum(dot(hidden, down).to(x.dtype))


def momentum(dtype, m=32, n=48):
    return (randn(dtype, m, n),)


def newton_schulz(x):
    x = x / (x.float().norm() + 1e-7).to(x.dtype)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


@case(wide(newton_schulz), momentum, (BF16,))
def muon_in_the_working_dtype(x):
    return newton_schulz(x)


def parameters(dtype, n=2048):
    return randn(dtype, n), randn(dtype, n), randn(dtype, n)


@wide
def nesterov_ref(p, g, velocity):
    g = g + 0.01 * p
    velocity = 0.9 * velocity + g
    return p - 0.1 * (g + 0.9 * velocity), velocity


@case(nesterov_ref, parameters, (BF16, F32))
def nesterov_by_foreach_ops(p, g, velocity):
    g = g.add(p, alpha=0.01)
    velocity = velocity.mul(0.9).add(g)
    return p.add(g.add(velocity, alpha=0.9), alpha=-0.1), velocity
