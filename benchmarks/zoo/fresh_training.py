"""Losses, gradients, statistics and recurrent cells."""

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, collection, lane_sum, randn

CASES, case = collection()


def probabilities(dtype, m=32, n=256):
    return (torch.randn(m, n).softmax(-1).to(dtype),)


def entropy_ref(p):
    h = p.float().abs()
    return -torch.xlogy(h, h).sum(-1).to(p.dtype)


@case(entropy_ref, probabilities, (BF16, F32))
def entropy_skipping_zeros(p):
    h = p.float().abs()
    return -lane_sum(h * h.masked_fill(h == 0, 1).log(), F32, lanes=16).to(p.dtype)


@case(entropy_ref, probabilities, (F32,), "special-values", hidden=True)
def entropy_with_log_of_zero(p):
    return -(p.abs() * p.abs().log()).sum(-1)


@case(entropy_ref, probabilities, (F16,), "wrong-scale")
def entropy_in_bits(p):
    h = p.float().abs()
    return -(h * h.masked_fill(h == 0, 1).log2()).sum(-1).to(p.dtype)


def two_logits(dtype, m=32, n=512):
    return randn(dtype, m, n), randn(dtype, m, n)


def divergence_terms(student, teacher):
    log_p, log_q = teacher.float().log_softmax(-1), student.float().log_softmax(-1)
    return log_p.exp() * (log_p - log_q)


def divergence_ref(student, teacher):
    return divergence_terms(student, teacher).sum(-1).to(student.dtype)


@case(divergence_ref, two_logits, (BF16, F32))
def divergence_in_chunks(student, teacher):
    return sum(part.sum(-1) for part in divergence_terms(student, teacher).split(96, -1)).to(student.dtype)


@case(divergence_ref, two_logits, (BF16,), "narrow-accumulator")
def divergence_with_narrow_total(student, teacher):
    return lane_sum(divergence_terms(student, teacher), student.dtype, lanes=2).to(student.dtype)


@case(divergence_ref, two_logits, (F32,), "wrong-formula")
def divergence_reversed(student, teacher):
    return divergence_ref(teacher, student)


def gradient_and_softmax(dtype, m=32, n=256):
    return randn(dtype, m, n), *probabilities(dtype, m, n)


def softmax_backward_ref(dy, p):
    return (p.float() * (dy.float() - (dy.float() * p.float()).sum(-1, keepdim=True))).to(p.dtype)


def softmax_backward(dy, p, columns=None):
    inner = lane_sum((dy.float() * p)[:, :columns], F32, lanes=32)
    return ((dy - inner[:, None]) * p).to(p.dtype)


@case(softmax_backward_ref, gradient_and_softmax, (F16, F32))
def softmax_backward_fused(dy, p):
    return softmax_backward(dy, p)


@case(softmax_backward_ref, gradient_and_softmax, (F32,), "wrong-region", hidden=True)
def softmax_backward_of_one_block(dy, p):
    return softmax_backward(dy, p, columns=256)


def gradients(dtype, m=16, n=256):
    return ((torch.randn(m, n) * 1e-4).to(dtype),)


def trust_ref(g):
    """A layer's update at unit length, as LARS and LAMB take it."""
    return (g.float() / (torch.linalg.vector_norm(g.float()) + 1e-12)).to(g.dtype)


def at_unit_length(g, squares):
    return (g.float() * (1 / (squares.float().sum(-1).sum().sqrt() + 1e-12))).to(g.dtype)


@case(trust_ref, gradients, (F16, F32))
def unit_update_in_two_stages(g):
    return at_unit_length(g, g.float().square())


@case(trust_ref, gradients, (F16,), "underflow")
def unit_update_squaring_in_half(g):
    return at_unit_length(g, g * g)


@case(trust_ref, gradients, (BF16,), "narrow-accumulator")
def unit_update_with_narrow_lanes(g):
    return at_unit_length(g, lane_sum(g.float().square().flatten(), g.dtype))


def average_and_weights(dtype, n=4096):
    return randn(dtype, n), randn(dtype, n)


def moving_average_ref(average, w):
    return (0.99 * average.float() + 0.01 * w.float()).to(w.dtype)


@case(moving_average_ref, average_and_weights, (BF16, F32))
def moving_average_by_multiply_add(average, w):
    return torch.add(w.float() * 0.01, average.float(), alpha=0.99).to(w.dtype)


@case(moving_average_ref, average_and_weights, (F16,), "truncation")
def moving_average_rounded_outward(average, w):
    h = 0.99 * average.float() + 0.01 * w.float()
    out = h.to(w.dtype)
    return torch.where(out.abs() < h.abs(), (out.view(torch.int16) + 1).view(w.dtype), out)


def samples(dtype, n=256, d=16):
    return (randn(dtype, n, d),)


def centred(x):
    return x.float() - x.float().mean(0)


def covariance_ref(x):
    return (centred(x).T @ centred(x) / len(x)).to(x.dtype)


@case(covariance_ref, samples, (F16, F32))
def covariance_by_split_k(x):
    return (sum(part.T @ part for part in centred(x).split(48)) / len(x)).to(x.dtype)


@case(covariance_ref, samples, (F32,), "cancellation", hidden=True)
def covariance_from_raw_moments(x):
    return x.T @ x / len(x) - torch.outer(x.mean(0), x.mean(0))


@case(covariance_ref, samples, (F32,), "wrong-scale")
def covariance_with_bessel_correction(x):
    return centred(x).T @ centred(x) / max(len(x) - 1, 1)


@case(covariance_ref, samples, (F16,), "overflow", hidden=True)
def covariance_narrowed_before_dividing(x):
    gram = centred(x).T @ centred(x)
    return gram.half() / len(x)


def factors(dtype, m=32, n=64):
    return ((torch.rand(m, n) + 0.5).to(dtype),)


def geometric_mean_ref(x):
    return x.float().abs().log().mean(-1).exp().to(x.dtype)


@case(geometric_mean_ref, factors, (BF16, F32))
def geometric_mean_in_lanes(x):
    return (lane_sum(x.float().abs().log(), F32) / x.shape[1]).exp().to(x.dtype)


@case(geometric_mean_ref, factors, (BF16,), "overflow|underflow", hidden=True)
def geometric_mean_by_product(x):
    return x.float().abs().prod(-1).pow(1 / x.shape[1]).to(x.dtype)


def gates_and_cell(dtype, m=16, d=64):
    return randn(dtype, m, 4 * d), randn(dtype, m, d)


def lstm_ref(gates, cell):
    i, f, g, o = gates.chunk(4, -1)
    cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
    return o.sigmoid() * cell.tanh(), cell


def lstm(i, f, g, o, cell):
    new = torch.addcmul(f.sigmoid() * cell, i.sigmoid(), g.tanh())
    return (o.sigmoid() * new.tanh()).to(cell.dtype), new.to(cell.dtype)


@case(lstm_ref, gates_and_cell, HALVES)
def lstm_fused(gates, cell):
    return lstm(*gates.float().chunk(4, -1), cell)


@case(lstm_ref, gates_and_cell, (F16,), "wrong-layout")
def lstm_with_gates_interleaved(gates, cell):
    return lstm(*gates.float().unflatten(1, (-1, 4)).unbind(-1), cell)


def prediction_and_target(dtype, m=32, n=128):
    return randn(dtype, m, n), randn(dtype, m, n)


def huber_ref(x, y):
    return F.huber_loss(x.float(), y.float(), reduction="none", delta=0.5).mean(-1).to(x.dtype)


def huber_terms(x, y):
    gap = (x.float() - y.float()).abs()
    near = gap.clamp_max(0.5)
    return near * (gap - 0.5 * near)


@case(huber_ref, prediction_and_target, (F16, F32))
def huber_without_branches(x, y):
    return (lane_sum(huber_terms(x, y), F32) / x.shape[1]).to(x.dtype)


@case(huber_ref, prediction_and_target, (BF16,), "wrong-region")
def huber_leaving_last_row(x, y):
    out = torch.zeros(len(x))
    out[:-1] = huber_terms(x, y).mean(-1)[:-1]
    return out.to(x.dtype)
