"""What the audit must not report, and what it must leave as it is."""

import gc
import math
import sys
import tracemalloc
import weakref

import pytest
import torch
from audit_support import audited, brief, randn
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import ulprit

DTYPES = [torch.float16, torch.bfloat16, torch.float32]
KEEP = torch.ones(32, 32).tril()
MASKS = {
    "filled": lambda s: s.masked_fill(KEEP == 0, -math.inf),
    "added": lambda s: s + torch.full_like(s, -math.inf).triu(1),
    "lowest": lambda s: s + ((1 - KEEP) * torch.finfo(s.dtype).min).to(s.dtype),
    "lowest first": lambda s: ((1 - KEEP) * torch.finfo(s.dtype).min).to(s.dtype) + s,
    "lowest twice": lambda s: s + 2 * ((1 - KEEP).to(s.dtype) * torch.finfo(s.dtype).min),
    "cast from -1e9": lambda s: s + ((1 - KEEP) * -1e9).to(s.dtype),
    "times -1e9": lambda s: s + (1 - KEEP).to(s.dtype) * -1e9,
    "over a temperature": lambda s: s.masked_fill(KEEP == 0, torch.finfo(s.dtype).min) / 0.5,
    "log of zero": lambda s: s + KEEP.to(s.dtype).log(),
}


@pytest.mark.parametrize("ranges_only", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("mask", MASKS)
def test_masks(mask, dtype, ranges_only):
    scores = randn(2, 32, 32, dtype=dtype) * 20
    audit = audited(lambda: MASKS[mask](scores).softmax(-1) @ scores, ranges_only=ranges_only)
    assert audit.ok, audit


def test_log_of_zero_that_is_no_mask_is_reported():
    assert brief(audited(lambda: KEEP.log().sum()))[0][:2] == ("special-values", "log")


@pytest.mark.parametrize("ranges_only", [False, True])
def test_softmax_tails(ranges_only):
    logits = randn(4, 1000) * 30
    assert (logits.half().softmax(-1) == 0).float().mean() > 0.9
    with ulprit.audit(ranges_only=ranges_only) as audit:
        logits.half().softmax(-1)
        logits.softmax(-1).half()
        weights = (logits.half() - logits.half().amax(-1, keepdim=True)).exp()
        p = weights / weights.sum(-1, keepdim=True)
        torch.where(p > 0, p * p.log(), 0).sum()
    assert audit.ok, audit


def test_infinities_inside_pytorchs_own_gradients():
    x = torch.zeros(3, 4, requires_grad=True)
    with ulprit.audit() as audit:
        (
            x.norm(dim=1).sum() + x.std(1).sum() + (x**0).sum() + torch.xlogy(x.detach(), x + 1).sum()
        ).backward()
    assert x.grad.isfinite().all() and audit.ok, audit


def test_a_descent_that_converges_has_not_stalled():
    target, weight = randn(16), nn.Parameter(torch.zeros(16))
    optimizer = torch.optim.SGD([weight], lr=0.1)
    with ulprit.audit() as audit:
        for _ in range(120):
            before = weight.detach().clone()
            weight.grad = 2 * (before - target)
            optimizer.step()
    assert torch.equal(before, weight) and weight.grad.any()
    assert audit.ok, audit


def test_a_loss_scaler_overflows_on_purpose():
    def step(scaler):
        layer = nn.Linear(8, 8)
        with torch.autocast("cpu", torch.float16):
            loss = layer(randn(4, 8)).float().sum()
        if scaler is None:
            return (loss * 2.0**20).backward()
        scaler.scale(loss).backward()
        scaler.step(torch.optim.SGD(layer.parameters()))
        scaler.update()

    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
    assert audited(step, scaler).findings == () and scaler.get_scale() == 2.0**19
    assert audited(step, None).findings[0].cause == "overflow"


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 16)
        self.conv, self.norm = nn.Conv1d(16, 16, 3, padding=1), nn.BatchNorm1d(16)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        self.head = nn.Linear(16, 20)

    def forward(self, ids):
        x = self.norm(self.conv(self.embed(ids).mT)).mT
        return self.head(checkpoint(self.layer, x, use_reentrant=False))


def train(dtype=torch.float32, steps=2):
    torch.manual_seed(0)
    model = Net().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        ids = torch.randint(20, (4, 8))
        optimizer.zero_grad()
        functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    with torch.inference_mode():
        draws = model.eval()(ids)[:, -1].float().softmax(-1).multinomial(1)
    return [*model.state_dict().values(), draws, torch.get_rng_state()]


def same_bits(first, second):
    return all(
        torch.equal(a.reshape(-1).view(torch.uint8), b.reshape(-1).view(torch.uint8))
        for a, b in zip(first, second, strict=True)
    )


@pytest.mark.parametrize(
    ("dtype", "options"),
    [(torch.float32, {}), (torch.float32, {"ranges_only": True}), (torch.bfloat16, {"every": 2})],
)
@pytest.mark.slow
def test_training_keeps_its_bits_and_its_random_stream(dtype, options):
    plain = train(dtype)
    with ulprit.audit(**options) as audit:
        watched = train(dtype)
    assert same_bits(plain, watched)
    assert audit.ok if dtype == torch.float32 else audit.findings, audit


@pytest.mark.parametrize("function", [lambda x: x.prod(1), lambda x: x.masked_fill(x > 1, x[0, 0])])
def test_gradients_that_pytorch_takes_otherwise_under_a_mode(function):
    def gradient():
        x = (randn(30, 40).sigmoid() + 0.5).requires_grad_()
        y = function(x)
        (y * randn(*y.shape, seed=1)).sum().backward()
        return [x.grad]

    with ulprit.audit() as audit:
        watched = gradient()
    assert same_bits(gradient(), watched)
    assert [u.count for u in audit.unjudged] == [1] and audit.verdict == "inconclusive"


def test_an_op_that_reads_what_it_overwrites():
    x = randn(64)
    expected = (x * x).exp()
    assert audited(lambda: torch.exp(x.mul_(x), out=x)).ok and torch.equal(x, expected)


def test_no_tensor_or_module_is_kept_alive():
    with ulprit.audit() as audit:
        layer = nn.Linear(8, 8, dtype=torch.float16)
        output = layer(torch.ones(2, 8, dtype=torch.float16)) * 1e6 * 1e3
        references = [weakref.ref(value) for value in (layer, output, output.untyped_storage())]
        del layer, output
        gc.collect()
        assert [reference() for reference in references] == [None] * 3
    assert audit.findings


@pytest.mark.slow
def test_memory_stays_flat():
    def steps(count):
        for _ in range(count):
            layer = nn.Linear(4, 4, dtype=torch.float16)
            (layer(torch.full((2, 4), 1e-9).half()) / 0).sum().backward()
        gc.collect()
        # Python's attribute cache keeps up to 4,096 names alive.
        getattr(sys, "_clear_internal_caches", sys._clear_type_cache)()
        return tracemalloc.get_traced_memory()[0]

    with ulprit.audit() as audit:
        steps(5)
        tracemalloc.start()
        try:
            early, late = steps(5), steps(40)
        finally:
            tracemalloc.stop()
    # One small object for each of a step's 20 ops would be 40 kB.
    assert late - early < 8_000 and audit.findings[0].count == 50


def test_the_fix_for_the_exponential_zero_leaves_nothing_to_report():
    torch.manual_seed(20)
    with ulprit.audit() as audit:
        noise = ulprit.safe.exponential_(torch.empty(8192, dtype=torch.float16))
        ulprit.safe.sum(torch.full((8192,), 1e-4, dtype=torch.float16) / noise)
    assert audit.ok, audit


def test_convolution_gradient_whose_terms_cancel_across_the_batch():
    x, weight = randn(8, 16, 11, 11).relu() + 0.5, randn(32, 16, 3, 3).requires_grad_()
    gradient = randn(8, 32, 1, 1) + 0.1 * randn(8, 32, 9, 9)
    audit = audited(lambda: functional.conv2d(x, weight).backward(gradient))
    assert audit.ok, audit


def test_bfloat16_attention_may_round_its_weights_and_keep_a_rough_logsumexp():
    q, k, v = (randn(1, 2, 64, 16, dtype=torch.bfloat16, seed=seed) for seed in range(3))
    audit = audited(lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True))
    assert audit.ok, audit
