import json
import math
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import torch
from samplers import CALIBRATION, FAULTS, FOUR, LOOSE_RATE, SOUND, exponential, false_alarms, multinomial, own
from scipy import stats
from torch.distributions import Bernoulli, Beta, Categorical, Exponential, Gumbel, Normal, Uniform

import ulprit
from ulprit import check_sampler, formats, safe
from ulprit._samplers import frequencies

NORMAL, UNIFORM = Normal(0.0, 1.0), Uniform(0.0, 1.0)


def quick(sample, distribution, **options):
    return check_sampler(sample, distribution, **{"draws": 1 << 18, "raise_exception": False} | options)


def rvs(d, n):
    return d.rvs(n)


@pytest.mark.parametrize(
    ("name", "cause", "words"),
    [
        ("float16 exponential_", "outside-support", r"are 0, which Exponential\(rate=1024\) never gives"),
        ("float16 multinomial", "outside-support", "151,936 categories, all but 2,048 masked"),
        ("uniform narrowed to bfloat16", "outside-support", "just below 1 rounds up to it in bfloat16"),
        ("Gumbel from bfloat16 uniforms", "wrong-distribution", "None of [0-9,]+ draws fell"),
        ("Gumbel-max, bfloat16 uniforms", "wrong-distribution", "noise and the scores in float32"),
        ("Gumbel-max, noise narrowed to bfloat16", "wrong-distribution", "lean toward low indices"),
    ],
)
def test_known_faults_are_flagged(name, cause, words):
    with pytest.raises(ulprit.CheckError, match=words) as raised:
        check_sampler(*FAULTS[name])
    report = raised.value.report
    assert (report.verdict, report.causes, report.rarest_fault) == ("bug", (cause,), None)


@pytest.mark.parametrize("name", [name for name in SOUND if name.startswith("safe float16")])
def test_safes_versions_pass(name):
    assert check_sampler(*SOUND[name]).verdict == "rounding"


def test_scores_in_bfloat16_are_allowed_to_bfloat16_probabilities():
    equal = Categorical(torch.ones(4, dtype=torch.bfloat16))
    assert check_sampler(multinomial(safe.multinomial, torch.bfloat16), equal, harder=False, draws=1 << 23)


def below_the_top(dtype):
    def sample(d, n):
        top = torch.nextafter(d.high.to(dtype), d.low.to(dtype))
        return own(d, n).to(dtype).clamp_max(top)

    return sample


def truncated(d, n):
    return torch.from_numpy(formats.get("bfloat16").round(own(d, n), rounding="toward-zero")).bfloat16()


def redrawn(d, n):
    x = own(d, 2 * n).bfloat16()
    return x[x < d.high][:n]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float64])
def test_narrowed_samplers_pass(dtype):
    assert quick(lambda d, n: own(d, n).to(dtype), Normal(0.3, 1.7))
    assert quick(lambda d, n: safe.cast_no_underflow(own(d, n), dtype), Gumbel(0.0, 1.0))
    assert quick(exponential(safe.exponential_, dtype), Exponential(0.3))


@pytest.mark.parametrize(
    ("sample", "distribution"),
    [
        (own, UNIFORM),
        (own, Uniform(*torch.tensor([0, 1], dtype=torch.bfloat16))),
        (below_the_top(torch.float16), UNIFORM),
        (below_the_top(torch.bfloat16), Uniform(0.0, 3.0)),
        (truncated, UNIFORM),
        (redrawn, UNIFORM),
        (own, Normal(*torch.tensor([0.3, 1.7], dtype=torch.bfloat16))),
        (lambda d, n: torch.randn(n).half() * d.scale.half() + d.loc.half(), Normal(-2.1, 0.7)),
        (own, Normal(torch.zeros(1), torch.ones(1))),
        (own, Bernoulli(0.3)),
        (lambda d, n: torch.rand(n) < d.logits.sigmoid(), Bernoulli(logits=torch.tensor(-3.0))),
        (own, Categorical(torch.tensor([[0, 3.0, 1, 0]]))),
        (own, Categorical(logits=torch.linspace(-9, 9, 1000).bfloat16())),
        (own, Categorical(torch.ones(1))),
        (lambda d, n: safe.multinomial(d.probs.half(), n, True), FOUR),
        (rvs, stats.expon(0, 2)),
        (rvs, stats.bernoulli(p=0.2)),
        (rvs, stats.beta(0.5, 0.5)),
        (rvs, stats.norm(1e9, 1)),
        (rvs, stats.rv_discrete(values=([0.1, 2, 7], [0.2, 0.3, 0.5]))()),
        (lambda d, n: d.rvs(n).astype(ml_dtypes.bfloat16), stats.poisson(300)),
        (lambda d, n: d.rvs(n).astype(np.float16), stats.gamma(0.1)),
        (lambda d, n: formats.get("float16").round(d.rvs(n)).astype(np.float16), stats.cauchy()),
    ],
)
def test_sound_samplers_pass(sample, distribution):
    assert check_sampler(sample, distribution, draws=1 << 18).ok


def test_a_jax_sampler():
    jax = pytest.importorskip("jax")
    assert quick(lambda d, n: jax.device_put(d.rvs(n).astype(ml_dtypes.bfloat16)), stats.norm())


def spoiled(value, sample=own):
    def spoil(d, n):
        x = torch.as_tensor(sample(d, n)).double()
        x[-1] = value
        return x

    return spoil


@pytest.mark.parametrize(
    ("sample", "distribution", "shown"),
    [
        (spoiled(math.nan), NORMAL, "nan"),
        (spoiled(math.inf), Gumbel(0.0, 1.0), "inf"),
        (spoiled(-math.inf), NORMAL, "-inf"),
        (spoiled(-1e-9), UNIFORM, "-1e-09"),
        (spoiled(0.5), Bernoulli(0.5), "0.5"),
        (spoiled(4), FOUR, "4"),
        (spoiled(-1), FOUR, "-1"),
        (spoiled(1), Categorical(logits=torch.tensor([0, -math.inf, 0])), "1"),
        (spoiled(2.5, rvs), stats.poisson(3), "2.5"),
        (spoiled(11, rvs), stats.binom(10, 0.5), "11"),
        (spoiled(1.001, rvs), stats.beta(2, 2), "1.001"),
    ],
)
def test_one_impossible_draw_is_enough(sample, distribution, shown):
    report = quick(sample, distribution)
    assert report.causes == ("outside-support",)
    assert f"1 of 4,096 draws is {shown}," in report.diagnoses[0].evidence


def without_the_rarest(d, n):
    return torch.multinomial(d.probs * (d.probs > 1e-4), n, True)


@pytest.mark.parametrize(
    ("sample", "distribution", "words"),
    [
        (lambda d, n: own(d, n).clamp(-3.5, 3.5), NORMAL, "None of"),
        (lambda d, n: own(d, n) * 1.03, NORMAL, "were expected"),
        (lambda d, n: own(d, n) + 0.03, NORMAL, "were expected"),
        (lambda d, n: own(d, n).bfloat16().float(), NORMAL, "all bfloat16 values"),
        (lambda d, n: (own(d, n).half().view(torch.int16) | 1).view(torch.float16), NORMAL, "were expected"),
        (
            lambda d, n: (own(d, n).to(torch.float8_e4m3fn).float() * 0.9).to(torch.float8_e4m3fn),
            NORMAL,
            "fell",
        ),
        (lambda d, n: (torch.randint(256, (n,)) / 256).bfloat16(), UNIFORM, "round to nearest once"),
        (lambda d, n: torch.ones(n), NORMAL, "None of"),
        (lambda d, n: torch.empty(n).exponential_(1 / d.rate.item()), Exponential(1.0), "rate=1024"),
        (lambda d, n: torch.randint(256, (n,)) / 256 < d.probs, Bernoulli(0.5), "probs=6.1035"),
        (without_the_rarest, Categorical(torch.tensor([1.0, 1e-5] * 300).pow(0.3)), "None of"),
        (lambda d, n: d.rvs(n) + (np.random.rand(n) < 0.05), stats.poisson(3), "were expected"),
        (lambda d, n: stats.t(30).rvs(n), stats.norm(), "were expected"),
    ],
)
def test_wrong_frequencies(sample, distribution, words):
    report = quick(sample, distribution)
    assert report.causes == ("wrong-distribution",)
    assert words in str(report)


@pytest.mark.parametrize("name", CALIBRATION)
def test_false_alarms_are_within_their_bound(name):
    seeds = 40
    assert false_alarms(*CALIBRATION[name], seeds, 1 << 13) <= stats.binom.isf(1e-3, seeds, LOOSE_RATE)


def test_the_level_of_a_test_is_met_and_not_wasted():
    masses = np.random.default_rng(0).dirichlet(np.ones(200))
    totals = np.concatenate([[0], np.cumsum(masses)])
    runs = frequencies.runs(masses, lambda a, b: (totals[b] - totals[a],) * 2, lambda a, b: "")
    tables = np.random.default_rng(1).multinomial(20_000, masses, 1500)
    for test, least in ((runs, 0.2), (frequencies.Trend(masses, 0.0), 0.05)):
        rate = np.mean([any(test.findings(counts, LOOSE_RATE)) for counts in tables])
        assert least * LOOSE_RATE < rate < LOOSE_RATE


def test_a_pass_says_what_it_could_have_seen():
    asked = []

    def sample(d, n):
        asked.append((d.rate.item(), n))
        return own(d, n)

    report = check_sampler(sample, Exponential(2.0), draws=10_000)
    assert {rate for rate, _ in asked} == {2, 1024}
    assert report.draws == sum(n for _, n in asked) == 20_000
    assert (1 - report.rarest_fault) ** 10_000 == pytest.approx(0.01, rel=0.01)
    assert "could have seen (99% of the time) spoils 0.00046 of draws" in str(report)
    assert json.loads(report.to_json())["rarest_fault"] == report.rarest_fault


def test_harder_parameters_can_be_declined():
    assert quick(*FAULTS["float16 exponential_"], harder=False)


@pytest.mark.parametrize(
    ("sample", "distribution", "words"),
    [
        (lambda d, n: torch.randn(n), NORMAL, "ignore its parameters"),
        (lambda d, n: torch.multinomial(FOUR.probs, n, True), FOUR, "ignore its parameters"),
        (lambda d, n: d.rvs(n, random_state=0), stats.norm(), "same draws on every call"),
        (lambda d, n: own(d, n).bfloat16(), Normal(100.25, 0.05), "too coarse"),
    ],
)
def test_what_cannot_be_known_is_inconclusive(sample, distribution, words):
    report = quick(sample, distribution)
    assert report.verdict == "inconclusive"
    assert words in report.summary


def test_the_seed_decides_the_draws_and_the_global_generators_are_restored():
    def firsts(seed):
        seen = []

        def sample(d, n):
            seen.append((random.random(), np.random.rand(), torch.rand(()).item()))
            return own(d, n)

        quick(sample, NORMAL, seed=seed, draws=1024, harder=False)
        return seen[0]

    def states():
        return random.getstate(), np.random.get_state()[1].tobytes(), torch.get_rng_state().numpy().tobytes()

    before = states()
    assert firsts(1) == firsts(1)
    assert not set(firsts(1)) & set(firsts(2))
    assert states() == before


def test_an_error_at_harder_parameters_names_them():
    with pytest.raises(RuntimeError, match="harder=False"):
        quick(lambda d, n: torch.multinomial(d.probs * torch.ones(4), n, True), FOUR)


@pytest.mark.parametrize(
    ("sample", "distribution", "options", "message"),
    [
        (NORMAL, own, {}, "sample must be a function"),
        (own, Beta(1.0, 1.0), {}, "not Beta"),
        (rvs, stats.norm, {}, "frozen SciPy"),
        (own, Normal(torch.zeros(3), 1.0), {}, "batch of 3"),
        (rvs, stats.norm([0, 1]), {}, "batch of 2"),
        (rvs, stats.gamma(-1), {}, "not valid"),
        (own, Exponential(0.0, validate_args=False), {}, "not valid"),
        (own, Categorical(torch.zeros(3), validate_args=False), {}, "all zero"),
        (own, Bernoulli(1.5, validate_args=False), {}, "negative"),
        (lambda d, n: own(d, n + 1), NORMAL, {}, "asked for"),
        (lambda d, n: own(d, n).tolist(), NORMAL, {}, "not list"),
        (lambda d, n: own(d, n).cfloat(), NORMAL, {}, "real numbers"),
        (lambda d, n: own(d, n).half() if n < 5000 else own(d, n), NORMAL, {}, "float16 at first"),
        (own, NORMAL, {"draws": 10}, "at least 1024"),
        (own, NORMAL, {"seed": -1}, "seed must be"),
    ],
)
def test_misuse(sample, distribution, options, message):
    with pytest.raises(ulprit.UsageError, match=message):
        quick(sample, distribution, **options)


def test_a_scipy_sampler_loads_no_framework():
    code = (
        "import sys, ulprit, scipy.stats as s;"
        "print(ulprit.check_sampler(lambda d, n: d.rvs(n), s.norm(), draws=1024).ok, 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "True False\n"
