"""Runs `check` with each op of PyTorch's OpInfo database as its own reference, on the database's samples.

Exits with 1 if a check crashes, if under 95% of the entries get a verdict, or if over 1% raise an alarm
that docs/pytorch-findings.md does not explain.
"""

import argparse
import collections
import fnmatch
import json
import random
import sys
import traceback
import warnings
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_leaves, tree_map_only

import ulprit
from ulprit._budget.running import run_kernel
from ulprit._check import Standard

DTYPES = ("float16", "bfloat16", "float32")
LEAST_JUDGED, MOST_UNEXPLAINED = 0.95, 0.01
# Eight to sixteen ULPs of bfloat16.
FAULT = 15 / 16
# Larger samples add time, and no new kind of op.
MOST_ELEMENTS = 100_000
# The entries whose alarms in 16 bits docs/pytorch-findings.md reproduces without ulprit.
FINDINGS = """
    index_put _unsafe_masked_index_put_accumulate index_reduce.mean index_reduce.prod addbmm
    nn.functional.interpolate.area nn.functional.conv_transpose[123]d _segment_reduce.*
    log_softmax masked.log_softmax *batch_norm* nn.functional.instance_norm
    grid_sampler_[23]d nn.functional.grid_sample nn.functional.interpolate.linear
    nn.functional.interpolate.trilinear nn.functional.interpolate.bicubic
    addr cross linalg.cross nn.functional.bilinear nn.functional.nll_loss nn.functional.mse_loss
    nn.functional.huber_loss nn.functional.soft_margin_loss logit mvlgamma.* div.trunc_rounding special.i0e
    matrix_exp
"""
# An entry is filed under the first of these that any of its samples has.
OUTCOMES = ("crash", "alarm", "finding", "rounding", "inconclusive", "not deterministic", "no sample")


class Trial(NamedTuple):
    op: str
    dtype: str
    outcome: str
    detail: str = ""
    when_scaled: str | None = None


def _matches(name, patterns):
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def _run(op, call, seed, fill):
    """The op's own results, with this seed and with unwritten memory holding NaN or not."""
    args, kwargs = tree_map_only(torch.Tensor, lambda t: t.detach().clone(), call)
    torch.manual_seed(seed)
    before = torch.get_rng_state()
    torch._C._set_deterministic_algorithms(fill, warn_only=True)
    try:
        result = op(*args, **kwargs)
    finally:
        torch._C._set_deterministic_algorithms(False)
    return result, not torch.equal(before, torch.get_rng_state())


def _is_deterministic(op, call):
    """Decided without ulprit: the op draws no random numbers, and gives no unwritten memory."""
    # The database hides a random op's draws by putting the generator back.
    with mock.patch.object(database, "wrapper_set_seed", lambda f, *args, **kwargs: f(*args, **kwargs)):
        first, drew = _run(op, call, 0, False)
    second, _ = _run(op, call, 0, True)
    pairs = zip(_tensors(first), _tensors(second), strict=True)
    unwritten = any(
        b.layout is torch.strided and b.is_floating_point() and b.isnan().sum() > a.isnan().sum()
        for a, b in pairs
    )
    return not (drew or unwritten or op.has_nondeterministic_output)


def _tells_something(results):
    """`check` rightly refuses a float64 result, and one that is all zeros or all NaN."""
    dense = [t.to_dense() for t in results]
    narrow = all(t.dtype not in (torch.float64, torch.complex128) for t in dense)
    return not dense or (narrow and any(((t != 0) & (t == t)).any() for t in dense))


def _calls(op, dtype, count, seed, gradients):
    """A seeded choice of samples, by preference those with several elements and a telling result."""
    random.seed(seed)
    torch.manual_seed(seed)
    samples = op.sample_inputs("cpu", dtype, gradients and op.supports_autograd, set_seed=False)
    calls = [((sample.input, *sample.args), sample.kwargs) for sample in samples]
    random.Random(f"{op.full_name} {seed}").shuffle(calls)
    good, poor = [], []
    for call in calls:
        sizes = [t.numel() for t in _tensors(call)]
        if sum(sizes) > MOST_ELEMENTS:
            continue
        try:
            results = _tensors(_run(op, call, 0, False)[0])
        except Exception:
            continue
        if not results or any(t.numel() for t in results):
            (good if _tells_something(results) and max(sizes, default=2) > 1 else poor).append(call)
        if len(good) == count:
            break
    return good or poor[:count]


def _when_scaled(op, oracle):
    """The control: the verdict once the op's floats are a little too small. None if that changes none."""
    changed = []

    def shrink(tensor):
        if not (tensor.is_floating_point() or tensor.is_complex()):
            return tensor
        changed.append(bool((tensor.isfinite() & (tensor != 0)).any()))
        return tensor * FAULT

    judgement = run_kernel(lambda *a, **k: tree_map_only(torch.Tensor, shrink, op(*a, **k)), oracle, False)
    return str(judgement.report.verdict) if any(changed) else None


def _trial(op, dtype, call, gradients, contract):
    name = op.full_name
    if not _is_deterministic(op, call):
        return Trial(name, dtype, "not deterministic")
    try:
        # The two halves of `check`, so that the budget serves twice.
        standard = Standard.of(op, call, kernel=op, contract=contract, gradients=gradients)
        oracle = standard.oracle(call)
        report = standard.check(op, oracle, diagnose=False)
        seen = _when_scaled(op, oracle) if report.ok and not gradients else None
    except Exception as error:
        if gradients and ("gradients=True" in str(error) or "ill-defined" in str(error)):
            return Trial(name, dtype, "no sample")
        return Trial(name, dtype, "crash", "".join(traceback.format_exception(error, limit=-3)))
    if report.verdict == "bug":
        known = dtype != "float32" and _matches(name, FINDINGS.split())
        return Trial(name, dtype, "finding" if known else "alarm", str(report))
    return Trial(name, dtype, str(report.verdict), "" if report.ok else str(report), seen)


def entries(patterns=("*",), dtypes=DTYPES, gradients=False):
    return [
        (op, dtype)
        for op in database.op_db
        for dtype in dtypes
        if _matches(op.full_name, patterns)
        and getattr(torch, dtype)
        in (op.supported_backward_dtypes if gradients else op.supported_dtypes)("cpu")
    ]


def survey(op, dtype, samples=2, seed=0, gradients=False, strict=False):
    """One trial for each chosen sample of an entry."""
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng():
        calls = _calls(op, getattr(torch, dtype), samples, seed, gradients)
        trials = [_trial(op, dtype, call, gradients, ulprit.Contract(strict=strict)) for call in calls]
    return trials or [Trial(op.full_name, dtype, "no sample")]


def outcome(trials):
    return min((trial.outcome for trial in trials), key=OUTCOMES.index)


def summarise(trials):
    """Prints a table of entries, and says whether the targets are met."""
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.op, trial.dtype].append(trial)
    rows = collections.defaultdict(collections.Counter)
    for (_, dtype), group in groups.items():
        rows[dtype][outcome(group)] += 1
    rows["all entries"] = total = sum(rows.values(), collections.Counter())
    rows["all samples"] = collections.Counter(trial.outcome for trial in trials)
    print(f"{'':12}", *OUTCOMES, sep="  ")
    for title, row in rows.items():
        print(f"{title:12}", *(f"{row[name]:{len(name)}}" for name in OUTCOMES), sep="  ")
    counted = max(sum(total[name] for name in OUTCOMES[:5]), 1)
    judged = (total["alarm"] + total["finding"] + total["rounding"]) / counted
    unexplained = total["alarm"] / counted
    print(f"Of {counted} deterministic entries: {judged:.1%} judged, {unexplained:.2%} unexplained alarms")
    controls = [trial.when_scaled == "bug" for trial in trials if trial.when_scaled is not None]
    if controls:
        print(f"Of {len(controls)} passing samples, {sum(controls)} are a bug when scaled by {FAULT}")
    return not total["crash"] and judged >= LEAST_JUDGED and unexplained <= MOST_UNEXPLAINED


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*", default=["*"], help="names or glob patterns, such as 'linalg.*'")
    parser.add_argument("--also", type=int, default=0, metavar="N", help="add N entries chosen by the seed")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--samples", type=int, default=2, help="for each entry")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--gradients", action="store_true", help="judge the backward passes too")
    parser.add_argument("--strict", action="store_true", help="under Contract(strict=True)")
    parser.add_argument(
        "--log", type=Path, help="keep the trials here, and skip entries that it has as passed"
    )
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report that is not a pass")
    options = parser.parse_args()
    logged = collections.defaultdict(list)
    if options.log and options.log.exists():
        for trial in (Trial(*row) for row in json.loads(options.log.read_text())):
            logged[trial.op, trial.dtype].append(trial)
    chosen = entries(options.ops, options.dtypes, options.gradients)
    chosen += random.Random(options.seed).sample(
        entries(["*"], options.dtypes, options.gradients), options.also
    )
    for op, dtype in chosen:
        key = op.full_name, dtype
        if key in logged and all(
            trial.outcome not in ("crash", "alarm", "inconclusive") for trial in logged[key]
        ):
            continue
        logged[key] = survey(op, dtype, options.samples, options.seed, options.gradients, options.strict)
        for trial in logged[key]:
            if trial.when_scaled not in (None, "bug"):
                print(trial.op, dtype, f"is {trial.when_scaled} when scaled", flush=True)
            if trial.detail and (options.verbose or trial.outcome in ("crash", "alarm")):
                print(trial.op, dtype, trial.outcome, f"\n{trial.detail}" * options.verbose, flush=True)
    trials = [trial for group in logged.values() for trial in group]
    if options.log:
        options.log.write_text(json.dumps(trials))
    return 0 if summarise(trials) else 1


if __name__ == "__main__":
    sys.exit(main())
