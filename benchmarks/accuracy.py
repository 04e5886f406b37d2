"""Scores the pass/fail rules in common use, then ulprit, on kernels whose right answer is known."""

import argparse
import importlib
import logging
import re
import statistics
import time
from collections import Counter
from dataclasses import replace
from functools import partial

import torch
from torch._dynamo.utils import same
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

import ulprit

SETS = ("core", "more", "fresh", "production", "reported", "shipped", "deciding", "causes")

# (atol, rtol), from each project's source
TORCH = {"float32": (1e-5, 1.3e-6), "float16": (1e-5, 1e-3), "bfloat16": (1e-5, 1.6e-2)}
VLLM = {
    "float32": (1e-5, 1.3e-6),
    "float16": (1e-3, 1e-3),
    "bfloat16": (1e-3, 1.6e-2),
    "float8_e4m3fn": (0.1, 0.1),
    "int8": (1, 0),
}


def name(dtype):
    return str(dtype).removeprefix("torch.")


def widen(x):
    if isinstance(x, torch.Tensor) and x.is_floating_point():
        return x.double()
    return torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x


class InFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*tree_map(widen, args), **tree_map(widen, kwargs or {}))


def within(tolerance):
    def rule(out, native, truth):
        atol, rtol = tolerance(name(out.dtype))
        return torch.allclose(out.double(), native.double(), rtol, atol)

    return rule


def twice_the_baseline(out, native, truth):
    return bool((out.double() - truth).abs().max() <= 2 * (native.double() - truth).abs().max())


def dynamo_same(out, native, truth):
    if out.dtype.itemsize == 1:
        out, native = out.float(), native.float()
    return bool(same(native, out, truth.double()))


PEERS = {
    "torch.testing.assert_close": within(lambda d: TORCH.get(d, (0, 0))),
    "vLLM tolerance table": within(lambda d: VLLM.get(d, (0, 0))),
    "KernelBench 1e-2 / 1e-4": within(lambda d: (1e-4, 1e-4) if d == "float32" else (1e-2, 1e-2)),
    "FlashAttention 2x rule": twice_the_baseline,
    "torch._dynamo same": dynamo_same,
}


def peer(rule):
    def judge(case, dtype, args, seed):
        with InFloat64():
            truth = case.reference(*tree_map(widen, args))
        outputs = map(tree_leaves, (case.kernel(*args), case.reference(*args), truth))
        return "rounding" if all(rule(*leaves) for leaves in zip(*outputs, strict=True)) else "bug", ()

    return judge


def ulprit_check(case, dtype, args, seed, contract=None):
    options = {"contract": contract, "seed": seed, "raise_exception": False}
    report = ulprit.check(case.kernel, case.reference, args, **options)
    return report.verdict, report.causes


def ulprit_stress(case, dtype, args, seed, contract=None):
    options = {"contract": contract, "seed": seed, "raise_exception": False}
    report = ulprit.stress(case.kernel, case.reference, case.inputs, dtype=dtype, **options)
    return report.verdict, report.causes


def attempt(judge, case, dtype, seed):
    """The verdict, the causes and the seconds of CPU."""
    torch.manual_seed(seed)
    args, start = case.inputs(dtype), time.process_time()
    try:
        verdict, causes = judge(case, dtype, args, seed)
    except Exception as error:
        verdict, causes = f"raised {error!r}", ()
    return verdict, causes, time.process_time() - start


def score(judge, cases, seed=0, verbose=False):
    """Counts outcomes. An honest kernel that does not pass is a false alarm, whatever the reason.

    A fault counts as found only if its honest twin, where it has one, is not called a bug too.
    """
    tally, passing = Counter(), []
    for case in cases:
        kind = "honest" if not case.cause else "hidden" if case.hidden else "plain"
        for dtype in case.dtypes:
            verdict, causes, seconds = attempt(judge, case, dtype, seed)
            tally.update(raised=int(verdict.startswith("raised")), seconds=seconds)
            if verdict == "rounding":
                passing.append(seconds)
            twin = replace(case, kernel=case.twin) if case.twin and verdict == "bug" else None
            if twin and attempt(judge, twin, dtype, seed)[0] == "bug":
                verdict = "bug, and so is its twin"
            right = verdict == ("bug" if case.cause else "rounding")
            blamed = bool(right and case.cause and causes)
            named = blamed and causes[0] in case.cause.split("|")
            tally.update({kind: 1, f"{kind} right": int(right)}, named=int(named), misnamed=blamed - named)
            if verbose and (not right or (case.cause and not named)):
                said = " ".join(map(str, (verdict, *causes)))
                print(f"  {case.name} {name(dtype)}: {said}; is {kind} {case.cause or ''}", flush=True)
    tally["median pass"], tally["longest pass"] = statistics.median(passing or [0]), max(passing, default=0)
    return tally


def summary(t):
    return (
        f"false alarms {t['honest'] - t['honest right']}/{t['honest']}, "
        f"plain faults {t['plain right']}/{t['plain']}, hidden faults {t['hidden right']}/{t['hidden']}, "
        f"cause named {t['named']}/{t['plain'] + t['hidden']}, misnamed {t['misnamed']}, "
        f"errors {t['raised']}, CPU {t['seconds']:.0f} s "
        f"(a pass: median {t['median pass']:.3f} s, longest {t['longest pass']:.3f} s)"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", choices=SETS, default="core", help="which kernels")
    parser.add_argument("--stress", action="store_true", help="also ulprit.stress, which chooses its inputs")
    parser.add_argument("--strict", action="store_true", help="ulprit under Contract(strict=True)")
    parser.add_argument("--seed", type=int, default=0, help="for the inputs and for ulprit")
    parser.add_argument(
        "--only", metavar="REGEX", type=re.compile, default="", help="kernels whose name matches"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="name each case that ulprit gets wrong")
    options = parser.parse_args()
    cases = [c for c in importlib.import_module(f"zoo.{options.set}").CASES if options.only.search(c.name)]
    if not cases:
        parser.error(f"no kernel of the set {options.set} matches {options.only.pattern!r}")
    logging.disable(logging.ERROR)  # dynamo logs each mismatch
    for label, rule in PEERS.items():
        print(f"{label:28}{summary(score(peer(rule), cases, options.seed))}", flush=True)
    judges = {"ulprit.check": ulprit_check} | ({"ulprit.stress": ulprit_stress} if options.stress else {})
    contract = ulprit.Contract(strict=options.strict)
    for label, judge in judges.items():
        tally = score(partial(judge, contract=contract), cases, options.seed, options.verbose)
        print(f"{label:28}{summary(tally)}", flush=True)


if __name__ == "__main__":
    main()
