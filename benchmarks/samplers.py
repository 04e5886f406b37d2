"""Times check_sampler on known faults and sound samplers, and counts its false alarms at a loose level.

Exits with 1 if a verdict is wrong, a fault takes too long to flag, or false alarms exceed their bound.
"""

import argparse
import sys
import time

import numpy as np
import torch
from scipy import stats
from torch.distributions import Bernoulli, Categorical, Exponential, Gumbel, Normal, Uniform

from ulprit import check_sampler, safe
from ulprit._samplers import check

SECONDS_TO_FLAG = 10
LOOSE_RATE = 0.2
FOUR = Categorical(torch.tensor([0.5, 0.25, 0.125, 0.125]))


def own(distribution, n):
    return distribution.sample((n,))


def exponential(fill, dtype):
    return lambda d, n: fill(torch.empty(n, dtype=dtype), d.rate.item())


def multinomial(draw, dtype):
    return lambda d, n: draw(d.probs.to(dtype).expand(n, -1), 1)


def gumbel_max(uniform, noise):
    """The uniform numbers are drawn in one dtype, and the noise made of them is narrowed to another."""

    def sample(d, n):
        u = torch.rand(n, len(d.logits), dtype=uniform)
        return (d.logits - u.log_().neg_().log_().to(noise)).argmax(-1)

    return sample


def gumbel_from_bfloat16(d, n):
    u = torch.rand(n, dtype=torch.bfloat16).float().clamp_min(2**-126)
    return d.loc - d.scale * (-u.log()).log()


FAULTS = {
    "float16 exponential_": (exponential(torch.Tensor.exponential_, torch.float16), Exponential(1.0)),
    "float16 multinomial": (multinomial(torch.multinomial, torch.float16), FOUR),
    "uniform narrowed to bfloat16": (lambda d, n: own(d, n).bfloat16(), Uniform(0.0, 1.0)),
    "Gumbel from bfloat16 uniforms": (gumbel_from_bfloat16, Gumbel(0.0, 1.0)),
    "Gumbel-max, bfloat16 uniforms": (gumbel_max(torch.bfloat16, torch.bfloat16), FOUR),
    "Gumbel-max, noise narrowed to bfloat16": (gumbel_max(torch.float32, torch.bfloat16), FOUR),
}
SOUND = {
    "safe float16 exponential_": (exponential(safe.exponential_, torch.float16), Exponential(1.0)),
    "safe float16 multinomial": (multinomial(safe.multinomial, torch.float16), FOUR),
    "safe bfloat16 multinomial": (multinomial(safe.multinomial, torch.bfloat16), FOUR),
    "Gumbel-max in float32": (gumbel_max(torch.float32, torch.float32), FOUR),
}
CALIBRATION = {
    "Exponential, float16": (exponential(safe.exponential_, torch.float16), Exponential(3.0)),
    "Normal, bfloat16": (lambda d, n: own(d, n).bfloat16(), Normal(0.0, 1.0)),
    "Uniform, float32": (own, Uniform(0.0, 1.0)),
    "Bernoulli": (own, Bernoulli(0.3)),
    "Categorical": (own, Categorical(logits=torch.linspace(0, 5, 50))),
    "SciPy Poisson": (lambda d, n: d.rvs(n), stats.poisson(20)),
}


def false_alarms(sample, distribution, seeds, draws):
    strict, check.FALSE_ALARM_RATE = check.FALSE_ALARM_RATE, LOOSE_RATE
    try:
        options = {"harder": False, "draws": draws, "raise_exception": False}
        return sum(not check_sampler(sample, distribution, seed=seed, **options) for seed in range(seeds))
    finally:
        check.FALSE_ALARM_RATE = strict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["faults", "sound", "calibration"])
    parser.add_argument("--seeds", type=int, help="by default 1, and 300 for the calibration")
    options = parser.parse_args()
    failed = False
    if options.part == "calibration":
        seeds = options.seeds or 300
        for name, case in CALIBRATION.items():
            count = false_alarms(*case, seeds, 1 << 15)
            failed |= count > stats.binom.isf(1e-3, seeds, LOOSE_RATE)
            print(f"{name:24}{count:5} of {seeds} ({count / seeds:.1%}; the bound is {LOOSE_RATE:.0%})")
        return int(failed)
    faulty = options.part == "faults"
    for name, case in (FAULTS if faulty else SOUND).items():
        right, seconds = 0, []
        for seed in range(options.seeds or 1):
            start = time.perf_counter()
            report = check_sampler(*case, seed=seed, raise_exception=False)
            seconds.append(time.perf_counter() - start)
            right += report.verdict == ("bug" if faulty else "rounding")
        failed |= right < len(seconds) or (faulty and max(seconds) > SECONDS_TO_FLAG)
        times = f"median {np.median(seconds):.2f} s, longest {max(seconds):.2f} s"
        print(f"{name:40}{right}/{len(seconds)} right, {times}; {report.summary}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
