"""Audits distilgpt2: what is found, and what that costs. Exits with 1 if a target is missed.

Needs transformers, and downloads the model (350 MB) on the first run.
"""

import argparse
import copy
import statistics
import sys
import time

import torch
import transformers

import ulprit

MODEL = "distilbert/distilgpt2"
TEXT = (
    "The harbour was quiet when the ferry came in, an hour late and low in the water. Nobody on the pier had "
    "expected passengers at that time of year, but eleven people walked down the ramp, and the last of them "
    "asked the way to the observatory. It had been closed since 1987. "
)
FULL_TARGET, RANGES_TARGET = 10, 2
BLOCK = 3


def load(dtype, attention="sdpa"):
    return transformers.AutoModelForCausalLM.from_pretrained(
        MODEL, dtype=dtype, attn_implementation=attention
    ).eval()


def tokens(length):
    ids = transformers.AutoTokenizer.from_pretrained(MODEL)(TEXT, return_tensors="pt").input_ids
    return ids.repeat(1, -(-length // ids.shape[1]))[:, :length]


def audited(model, ids, **options):
    with ulprit.audit(**options) as audit:
        logits = model(ids).logits
    return audit, logits


def clean_runs(ids):
    for dtype in (torch.float32, torch.bfloat16):
        for attention in ("sdpa", "eager"):
            model = load(dtype, attention)
            audit, logits = audited(model, ids)
            same = torch.equal(logits, model(ids).logits)
            print(f"{dtype}, {attention} attention, logits {'identical' if same else 'CHANGED'}: {audit}")
            # A finding here would need a reproducer, and there is none to give.
            yield same and audit.ok


class SquaresInHalf(torch.nn.Module):
    """A layer norm that takes its variance in float16."""

    def __init__(self, norm):
        super().__init__()
        self.norm = norm

    def forward(self, x):
        centred = x - x.mean(-1, keepdim=True)
        variance = centred.half().square().mean(-1, keepdim=True).float()
        return centred * torch.rsqrt(variance + self.norm.eps) * self.norm.weight + self.norm.bias


class AddsInBfloat16(torch.nn.Module):
    """A projection whose products are added one by one into a bfloat16 result."""

    def __init__(self, projection):
        super().__init__()
        self.projection = projection

    def forward(self, x):
        weight, bias = self.projection.weight, self.projection.bias
        rows = x.flatten(0, -2)
        terms = (rows[:, :, None] * weight[:, :8]).flatten(0, 1).bfloat16()
        index = torch.arange(len(rows)).repeat_interleave(len(weight))
        sums = torch.zeros(len(rows), 8, dtype=torch.bfloat16).index_put((index,), terms, accumulate=True)
        return torch.cat([sums.float(), rows @ weight[:, 8:]], -1).view(*x.shape[:-1], -1) + bias


class CastsUnscaled(torch.nn.Module):
    """An activation that is stored in fp8 with a scale a thousand times too large."""

    def __init__(self, activation):
        super().__init__()
        self.activation = activation

    def forward(self, x):
        return (self.activation(x) / 1000).to(torch.float8_e4m3fn).float() * 1000


def planted_faults(ids):
    healthy = load(torch.float32)
    for path, fault in (("ln_2", SquaresInHalf), ("mlp.c_proj", AddsInBfloat16), ("mlp.act", CastsUnscaled)):
        model, path = copy.deepcopy(healthy), f"transformer.h.{BLOCK}.{path}"
        model.set_submodule(path, fault(model.get_submodule(path)))
        findings = audited(model, ids)[0].findings
        print(f"{fault.__name__} in {path}: {', '.join(f.title for f in findings) or 'MISSED'}")
        yield bool(findings) and all(f.module == path for f in findings)


def costs(lengths, dtype, rounds):
    """Each run is a new audit, so it pays for every budget that it asks for."""
    model = load(dtype)
    for length in lengths:
        ids = tokens(length)
        runs = (
            lambda ids=ids: model(ids),
            lambda ids=ids: audited(model, ids),
            lambda ids=ids: audited(model, ids, ranges_only=True),
        )
        times = [[] for _ in runs]
        for _ in range(1 + rounds):
            for run, seen in zip(runs, times, strict=True):
                start = time.perf_counter()
                run()
                seen.append(time.perf_counter() - start)
        plain, full, ranges = (statistics.median(seen[1:]) for seen in times)
        print(
            f"{dtype}, {length:4} tokens: plain {plain * 1e3:5.0f} ms, full audit {full / plain:4.1f}x, "
            f"ranges only {ranges / plain:4.2f}x"
        )
        yield full <= FULL_TARGET * plain and ranges <= RANGES_TARGET * plain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=("findings", "cost"))
    parser.add_argument(
        "--tokens", type=int, nargs="+", default=[1, 16, 128, 512], help="the lengths to time"
    )
    parser.add_argument("--dtype", default="float32", help="the dtype to time")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    met = []
    with torch.no_grad():
        if options.only != "cost":
            met += [*clean_runs(tokens(64)), *planted_faults(tokens(64))]
        if options.only != "findings":
            met += costs(options.tokens, getattr(torch, options.dtype), options.rounds)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
