"""Routers of mixtures of experts, and samplers' filters."""

import math

import torch
import torch.nn.functional as F

from .cases import BF16, F16, F32, collection, dot, randn

CASES, case = collection()
K, GROUPS, KEPT_GROUPS = 4, 8, 3
WRONG = "wrong-formula|wrong-layout|wrong-region|wrong-scale|narrow-intermediate"


def logits(dtype, tokens=128, experts=64):
    if experts < K:
        raise ValueError("too few experts")
    return (randn(dtype, tokens, experts),)


def winners(keys, k=K, lowest_first=True):
    """By repeated maxima, as a warp finds them."""
    if not lowest_first:
        return keys.shape[1] - 1 - winners(keys.flip(1), k)
    return keys.sort(dim=1, descending=True, stable=True).indices[:, :k]


def normalised(weights):
    return weights / weights.sum(-1, keepdim=True)


def softmax_router_ref(x):
    weights, ids = x.float().softmax(-1).topk(K, sorted=False)
    return normalised(weights), ids.int()


@case(softmax_router_ref, logits, (BF16, F32))
def router_softmax_of_the_winners(x):
    ids = winners(x.float())
    return x.float().gather(1, ids).softmax(-1), ids.int()


@case(softmax_router_ref, logits, (BF16,))
def router_in_order_of_index(x):
    ids = winners(x.float(), lowest_first=False).sort().values
    return normalised(x.float().softmax(-1).gather(1, ids)), ids.int()


@case(softmax_router_ref, logits, (BF16, F32), WRONG)
def router_sorts_only_the_ids(x):
    weights, ids = router_softmax_of_the_winners(x)
    return weights, ids.sort().values


@case(softmax_router_ref, logits, (BF16,), WRONG)
def router_repeats_a_tied_expert(x):
    values = x.float().topk(K).values
    return values.softmax(-1), (x.float()[:, None] == values[..., None]).int().argmax(-1).int()


@case(softmax_router_ref, logits, (F16,), WRONG)
def router_takes_one_winner_from_each_quarter(x):
    parts = x.float().tensor_split(K, 1)
    starts = torch.tensor([0, *(part.shape[1] for part in parts[:-1])]).cumsum(0)
    ids = torch.stack([part.argmax(1) for part in parts], 1) + starts
    return x.float().gather(1, ids).softmax(-1), ids.int()


@case(softmax_router_ref, logits, (BF16,), WRONG)
def router_forgets_to_renormalise(x):
    weights, ids = x.float().softmax(-1).topk(K)
    return weights, ids.int()


def half_router_ref(x):
    weights, ids = x.softmax(-1).topk(K)
    return normalised(weights), ids


@case(half_router_ref, logits, (F16, BF16))
def router_wider_than_its_reference(x):
    ids = winners(x.float())
    return x.float().gather(1, ids).softmax(-1).to(x.dtype), ids


@case(half_router_ref, logits, (BF16,), WRONG)
def router_gives_the_least_first(x):
    return tuple(result.flip(1) for result in router_wider_than_its_reference(x))


def biased_logits(dtype, tokens=128, per_group=8):
    if per_group < 2:
        raise ValueError("a group is scored by two experts")
    return randn(dtype, tokens, GROUPS * per_group), randn(dtype, GROUPS * per_group) * 0.1


def grouped_ref(x, bias):
    scores = x.sigmoid()
    keys = scores + bias
    by_group = keys.view(len(x), GROUPS, -1)
    best = by_group.topk(2).values.sum(-1).topk(KEPT_GROUPS, sorted=False).indices
    kept = torch.zeros_like(by_group[..., 0]).scatter(1, best, 1).bool()[..., None].expand_as(by_group)
    ids = keys.masked_fill(~kept.reshape(x.shape), -math.inf).topk(K, sorted=False).indices
    return normalised(scores.gather(1, ids).float()) * 2.5, ids.int()


def grouped(x, bias, dtype=F32, lowest_first=True, scorers=2, weigh_with_bias=False):
    scores = x.to(dtype).sigmoid()
    keys = scores + bias.to(dtype)
    by_group = keys.reshape(len(x), GROUPS, -1)
    best = winners(by_group.topk(scorers).values.sum(-1), KEPT_GROUPS, lowest_first)
    members = (best[..., None] * by_group.shape[2] + torch.arange(by_group.shape[2])).flatten(1)
    ids = members.gather(1, winners(keys.gather(1, members), K, lowest_first))
    weights = (keys if weigh_with_bias else scores).gather(1, ids).float()
    return weights * (2.5 / weights.sum(-1, keepdim=True)), ids.int()


@case(grouped_ref, biased_logits, (BF16, F32))
def grouped_router_in_float32(x, bias):
    return grouped(x, bias)


@case(grouped_ref, biased_logits, (BF16,))
def grouped_router_highest_index_first(x, bias):
    return grouped(x, bias, x.dtype, lowest_first=False)


@case(grouped_ref, biased_logits, (BF16, F32), WRONG)
def grouped_router_scores_by_the_maximum(x, bias):
    return grouped(x, bias, scorers=1)


@case(grouped_ref, biased_logits, (BF16,), WRONG)
def grouped_router_weighs_with_the_bias(x, bias):
    return grouped(x, bias, weigh_with_bias=True)


@case(grouped_ref, biased_logits, (F32,), WRONG)
def grouped_router_ranks_in_bfloat16(x, bias):
    ids = grouped(x, bias, BF16)[1]
    return normalised(x.sigmoid().gather(1, ids.long())) * 2.5, ids


def layer_inputs(dtype, tokens=48, width=32, experts=8):
    if experts < 2:
        raise ValueError("too few experts")
    gate, weights = randn(dtype, width, experts), randn(dtype, experts, width, width)
    return randn(dtype, tokens, width), gate / width**0.5, weights / width**0.5


def dense_layer_ref(x, gate, experts):
    weights, ids = (x @ gate).float().softmax(-1).topk(2, sorted=False)
    results = torch.einsum("tw,tkwv->tkv", x.float(), experts[ids].float())
    return (results * normalised(weights)[..., None]).sum(1).to(x.dtype)


def looping_layer_ref(x, gate, experts):
    weights, ids = (x @ gate).float().softmax(-1).topk(2)
    weights, out = normalised(weights), torch.zeros(x.shape)
    for number, expert in enumerate(experts):
        tokens, places = torch.where(ids == number)
        out.index_add_(0, tokens, dot(x[tokens], expert) * weights[tokens, places, None])
    return out.to(x.dtype)


def layer(x, gate, experts, capacity=None):
    scores = dot(x, gate)
    ids = winners(scores, 2, lowest_first=False)
    shares = torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids).softmax(-1))
    if capacity is not None:
        shares = shares * ((shares > 0).cumsum(0) <= capacity)
    return (dot(x, experts) * shares.T[..., None]).sum(0).to(x.dtype)


@case(dense_layer_ref, layer_inputs, (BF16, F32))
def expert_layer_with_wide_logits(x, gate, experts):
    return layer(x, gate, experts)


@case(looping_layer_ref, layer_inputs, (BF16,))
def expert_layer_against_a_loop(x, gate, experts):
    return layer(x, gate, experts)


@case(looping_layer_ref, layer_inputs, (BF16,), WRONG)
def expert_layer_drops_tokens(x, gate, experts):
    return layer(x, gate, experts, capacity=2 * len(x) // len(experts) + 1)


def dispatch_ref(x):
    chosen = F.one_hot(x.float().sigmoid().topk(K).indices, x.shape[1]).sum(1)
    return chosen.T.bool(), chosen.sum(0)


@case(dispatch_ref, logits, (BF16,))
def dispatch_mask_and_counts(x):
    # Lanes of eight find their own winners first, so the order of ties follows no rule by index.
    order = torch.arange(x.shape[1]).remainder(8).argsort(stable=True)
    chosen = torch.zeros(x.shape, dtype=torch.int64).scatter(1, order[winners(x.float()[:, order])], 1)
    return chosen.T.bool(), chosen.sum(0)


def filter_ref(x):
    values, ids = x.sort(descending=True)
    return values[:, :K], ids[:, :K]


@case(filter_ref, logits, (BF16,))
def top_k_without_a_sort(x):
    ids = winners(x.float(), lowest_first=False)
    return x.gather(1, ids), ids
