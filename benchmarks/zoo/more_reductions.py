"""Losses, statistics, gathers, scans and selections."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, HALVES, chop, collection, lane_sum, randn

CASES, case = collection()


def rows(dtype, m=32, n=512):
    return (randn(dtype, m, n),)


# Log-sum-exp, cross entropy and masked softmax


def logsumexp_ref(x):
    return x.float().logsumexp(-1).to(x.dtype)


def online_logsumexp(x, guard=True, rescale=True, lanes=64):
    """Each lane keeps a running maximum and sum; the lanes are merged at the end."""

    def base(top):
        return top.masked_fill(top.isinf(), 0) if guard else top

    top = torch.full((len(x), min(lanes, x.shape[1])), -math.inf)
    total = torch.zeros_like(top)
    for block in F.pad(x.float(), (0, -x.shape[1] % top.shape[1]), value=-math.inf).split(lanes, -1):
        new_top = torch.maximum(top, block)
        shrink = (top - base(new_top)).exp() if rescale else 1
        total, top = total * shrink + (block - base(new_top)).exp(), new_top
    peak = base(top.amax(-1, keepdim=True))
    return ((total * (top - peak).exp()).sum(-1).log() + peak[:, 0]).to(x.dtype)


@case(logsumexp_ref, rows, (BF16, F32))
def logsumexp_online(x):
    return online_logsumexp(x)


@case(logsumexp_ref, rows, (F32,), "special-values", hidden=True)
def logsumexp_online_unguarded(x):
    return online_logsumexp(x, guard=False)


@case(logsumexp_ref, rows, (F16,), "wrong-formula|wrong-scale")
def logsumexp_without_rescaling(x):
    return online_logsumexp(x, rescale=False)


@case(logsumexp_ref, rows, (BF16,), "overflow|underflow", hidden=True)
def logsumexp_without_max(x):
    return x.float().exp().sum(-1).log().to(x.dtype)


def logits_and_labels(dtype, m=32, n=1000):
    labels = torch.randint(n, (m,))
    labels[3::4] = -100
    return randn(dtype, m, n), labels


def cross_entropy_ref(x, labels):
    return F.cross_entropy(x.float(), labels, reduction="none") / (labels >= 0).sum()


def token_losses(x, labels, held=F32):
    shifted = x.float() - x.float().amax(-1, keepdim=True)
    log_total = lane_sum(shifted.exp(), F32, lanes=64).log().to(held).float()
    return torch.where(labels >= 0, log_total - shifted.gather(1, labels.clamp_min(0)[:, None])[:, 0], 0)


@case(cross_entropy_ref, logits_and_labels, (BF16, F32))
def cross_entropy_fused(x, labels):
    return token_losses(x, labels) / (labels >= 0).sum()


@case(cross_entropy_ref, logits_and_labels, (BF16,), "wrong-scale")
def cross_entropy_counting_ignored(x, labels):
    return token_losses(x, labels) / len(labels)


@case(cross_entropy_ref, logits_and_labels, HALVES, "narrow-intermediate")
def cross_entropy_with_narrow_normaliser(x, labels):
    return token_losses(x, labels, held=x.dtype) / (labels >= 0).sum()


def scores_and_mask(dtype, m=32, n=256):
    keep = torch.rand(m, n) < 0.7
    keep[5::8] = False
    return randn(dtype, m, n), keep


def masked_softmax_ref(x, keep):
    p = x.float().masked_fill(~keep, -math.inf).softmax(-1)
    return torch.where(keep.any(-1, keepdim=True), p, 0).to(x.dtype)


@case(masked_softmax_ref, scores_and_mask, (F16, F32))
def masked_softmax_fused(x, keep):
    h = torch.where(keep, x.float(), -math.inf)
    e = (h - h.amax(-1, keepdim=True)).exp()
    p = e * lane_sum(e, F32, lanes=32).reciprocal()[:, None]
    return p.masked_fill(~keep.any(-1, keepdim=True), 0).to(x.dtype)


@case(masked_softmax_ref, scores_and_mask, (BF16,), "special-values")
def masked_softmax_with_nan_rows(x, keep):
    return torch.where(keep, x.float(), -math.inf).softmax(-1).to(x.dtype)


# Statistics and distances


def variance_ref(x):
    return (x.float() - x.float().mean(-1, keepdim=True)).square().mean(-1).to(x.dtype)


def welford(x, carry=F32, between=1, block=8):
    """Chan's merge of blocks, measured from the first element so that an offset costs nothing."""
    count, mean, m2 = 0, torch.zeros(len(x)), torch.zeros(len(x), dtype=carry)
    for part in (x.float() - x[:, :1].float()).split(block, -1):
        size, centre = part.shape[1], part.mean(-1)
        delta, share = centre - mean, size / (count + size)
        spread = (part - centre[:, None]).square().sum(-1) + delta * (delta * (between * count * share))
        count, mean, m2 = count + size, mean + delta * share, (m2 + spread).to(carry)
    return (m2.float() / count).to(x.dtype)


@case(variance_ref, rows, (BF16, F32))
def variance_by_welford(x):
    return welford(x)


@case(variance_ref, rows, (F32,), "wrong-formula|wrong-scale")
def variance_merged_without_means(x):
    return welford(x, between=0)


@case(variance_ref, rows, (BF16,), "narrow-accumulator")
def variance_with_narrow_m2(x):
    return welford(x, carry=x.dtype, block=4)


def vector_pairs(dtype, m=64, n=256):
    return randn(dtype, m, n), randn(dtype, m, n)


def cosine_ref(a, b):
    return (
        (F.normalize(a.float(), dim=-1, eps=1e-8) * F.normalize(b.float(), dim=-1, eps=1e-8))
        .sum(-1)
        .to(a.dtype)
    )


def three_dots(a, b):
    return [lane_sum(p.float() * q.float(), F32, lanes=32) for p, q in ((a, b), (a, a), (b, b))]


@case(cosine_ref, vector_pairs, (F16, F32))
def cosine_by_reciprocal_norms(a, b):
    to_a, to_b = (1 / dot.sqrt().clamp_min(1e-8)[:, None] for dot in three_dots(a, b)[1:])
    return lane_sum((a * to_a) * (b * to_b), F32, lanes=32).to(a.dtype)


@case(cosine_ref, vector_pairs, (F16,), "overflow")
def cosine_with_norm_product_in_half(a, b):
    ab, aa, bb = three_dots(a, b)
    return (ab / (aa * bb).half().float().sqrt().clamp_min(1e-16)).to(a.dtype)


@case(cosine_ref, vector_pairs, (F16,), "special-values", hidden=True)
def cosine_without_eps(a, b):
    ab, aa, bb = three_dots(a, b)
    return (ab / aa.sqrt() / bb.sqrt()).to(a.dtype)


def point_sets(dtype, m=32, n=24, d=32):
    return randn(dtype, m, d), randn(dtype, n, d)


def distance_ref(a, b):
    return (a.float()[:, None] - b.float()).square().sum(-1).sqrt().to(a.dtype)


@case(distance_ref, point_sets, (F16, F32))
def distance_in_lanes(a, b):
    return lane_sum((b.float() - a.float()[:, None]) ** 2, F32).sqrt().to(a.dtype)


@case(distance_ref, point_sets, (F32,), "cancellation", hidden=True)
def distance_by_matmul(a, b):
    return ((a * a).sum(-1)[:, None] + (b * b).sum(-1) - 2 * a @ b.T).clamp_min(0).sqrt()


# Gathers and scans


def table_and_bags(dtype, entries=200, d=64, bags=16, length=48):
    return randn(dtype, entries, d), torch.randint(entries, (bags, length))


def bag_ref(table, indices):
    return table.float()[indices].mean(1).to(table.dtype)


def bag_total(table, indices, carry=F32):
    total = torch.zeros(len(indices), table.shape[1], dtype=carry)
    for column in indices.T:
        total += table[column]
    return total.float()


@case(bag_ref, table_and_bags, (BF16, F32))
def bag_one_by_one(table, indices):
    return (bag_total(table, indices) / indices.shape[1]).to(table.dtype)


@case(bag_ref, table_and_bags, HALVES, "narrow-accumulator")
def bag_with_narrow_total(table, indices):
    return (bag_total(table, indices, table.dtype) / indices.shape[1]).to(table.dtype)


@case(bag_ref, table_and_bags, (F32,), "wrong-layout", hidden=True)
def bag_assuming_dense_table(table, indices):
    return bag_ref(table.as_strided(table.shape, (table.shape[1], 1)), indices)


def values_and_segments(dtype, n=512, d=32, segments=8):
    return randn(dtype, n, d), torch.randint(segments, (n,)).sort().values, segments


def segment_sum_ref(x, ids, segments):
    return torch.zeros(segments, x.shape[1]).index_add(0, ids, x.float()).to(x.dtype)


@case(segment_sum_ref, values_and_segments, (F16, F32))
def segment_sum_by_offsets(x, ids, segments):
    parts = x.float().split(ids.bincount(minlength=segments).tolist())
    return torch.stack([part.sum(0) for part in parts]).to(x.dtype)


@case(segment_sum_ref, values_and_segments, (BF16,), "narrow-accumulator")
def segment_sum_by_narrow_atomics(x, ids, segments):
    out = x.new_zeros(segments, x.shape[1])
    for row, segment in zip(x, ids.tolist(), strict=True):
        out[segment] += row
    return out


@case(segment_sum_ref, values_and_segments, (F16,), "wrong-region", hidden=True)
def segment_sum_of_whole_tiles(x, ids, segments):
    whole = len(x) // 32 * 32
    return segment_sum_ref(x[:whole], ids[:whole], segments)


def gates_and_steps(dtype, n=48, d=32):
    return randn(dtype, n, d), randn(dtype, n, d)


def decay(gate):
    return torch.sigmoid(gate.float() + 4)


def recur(gate, x, carry=F32):
    state, states = torch.zeros(x.shape[1]), []
    for a, b in zip(decay(gate), x.float(), strict=True):
        state = (a * state + b).to(carry).float()
        states.append(state)
    return torch.stack(states).to(x.dtype)


def recurrence_ref(gate, x):
    return recur(gate, x)


@case(recurrence_ref, gates_and_steps, (BF16, F32))
def recurrence_with_fused_multiply_add(gate, x):
    out, state = torch.empty(x.shape), torch.zeros(x.shape[1])
    for t, a in enumerate(decay(gate)):
        out[t] = state = (a.double() * state + x[t]).float()
    return out.to(x.dtype)


@case(recurrence_ref, gates_and_steps, (BF16,), "narrow-accumulator|narrow-intermediate")
def recurrence_with_narrow_state(gate, x):
    return recur(gate, x, carry=x.dtype)


@case(recurrence_ref, gates_and_steps, (F32,), "wrong-region|wrong-formula", hidden=True)
def recurrence_forgetting_between_chunks(gate, x):
    return torch.cat([recur(g, part) for g, part in zip(gate.split(64), x.split(64), strict=True)])


# Selections


def router_logits(dtype, tokens=128, experts=16):
    return (randn(dtype, tokens, experts),)


def routing_ref(x):
    top = x.float().softmax(-1).topk(min(2, x.shape[1])).values
    return (top / top.sum(-1, keepdim=True)).to(x.dtype)


def best_two(x):
    return x.float().sort(descending=True).values[:, :2]


@case(routing_ref, router_logits, (BF16, F32))
def routing_by_softmax_of_the_best(x):
    return best_two(x).softmax(-1).to(x.dtype)


@case(routing_ref, router_logits, (BF16,), "wrong-scale")
def routing_without_renormalising(x):
    return best_two(x.float().softmax(-1)).to(x.dtype)


@case(routing_ref, router_logits, (F16,), "truncation")
def routing_chopped(x):
    return chop(best_two(x).softmax(-1), x.dtype)


def long_rows(dtype, m=256, n=300):
    return (randn(dtype, m, n),)


def argmax_ref(x):
    return x.float().argmax(-1)


@case(argmax_ref, long_rows, (BF16, F32))
def argmax_in_two_stages(x):
    values, places = F.pad(x, (0, -x.shape[1] % 64), value=-math.inf).unflatten(1, (-1, 64)).max(-1)
    block = values.argmax(-1, keepdim=True)
    return (block * 64 + places.gather(1, block))[:, 0]


@case(argmax_ref, long_rows, (F32,), "wrong-region")
def argmax_without_tail(x):
    return x[:, : max(x.shape[1] // 64 * 64, 1)].argmax(-1)
