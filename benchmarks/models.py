"""`check_model` on pretrained models: honest ports, ports with a slip, the rules in use, and the cost.

python benchmarks/models.py [honest] [slips] [cost] [--prompts 1] [--models ...] [--ports ...] [--dtypes ...]

It needs transformers, onnx and onnxruntime, and downloads four models (0.8 GB). Each honest port is tried on
`--prompts` of the ten prompts, taken in turn. The cost is measured in a process of its own, on Linux.
"""

import argparse
import collections
import functools
import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import numpy_ports
import torch

import ulprit

# Otherwise transformers swaps layers for kernels from its hub.
os.environ.setdefault("USE_HUB_KERNELS", "0")

MODELS = {
    "gpt2": ("distilbert/distilgpt2", numpy_ports.Gpt2),
    "llama": ("HuggingFaceTB/SmolLM2-135M-Instruct", numpy_ports.Llama),
    "bert": ("sentence-transformers/all-MiniLM-L6-v2", numpy_ports.Bert),
}
ONNX_EXPORT = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
DTYPES = ("float32", "float16", "bfloat16")
PROMPTS = (
    "The history of floating-point arithmetic begins long before the electronic computer, with slide rules "
    "and tables of logarithms that engineers carried in their pockets every day of the week.",
    "def mean(values):\n    return sum(values) / len(values)\n",
    "What is the capital of Australia?",
    "1, 1, 2, 3, 5, 8, 13, 21, 34,",
    "Der Zug nach Hamburg hat heute zwanzig Minuten Versp\N{LATIN SMALL LETTER A WITH DIAERESIS}tung.",
    "the the the the the the the the the the the the",
    "Hi",
    "Preheat the oven, whisk two eggs with the sugar, and fold in the flour.",
    '{"name": "sensor-7", "values": [0.25, -3.5], "ok": true}',
    "She opened the door, and for a moment nobody in the room said a word. Then",
)
TOKENS = 32
LAYER = "model.layers"
# The model, the dtype, and for each slip its module and the words that name it.
SLIPS = [
    ("llama", "bfloat16", [("rope base", f"{LAYER}.7.self_attn", "base is 10000, not 100000")]),
    ("llama", "bfloat16", [("rope style", f"{LAYER}.19.self_attn", "RoPE's style")]),
    ("llama", "bfloat16", [("mask", f"{LAYER}.12.self_attn", "mask is off by one")]),
    ("llama", "bfloat16", [("head map", f"{LAYER}.25.self_attn", "GQA")]),
    ("llama", "bfloat16", [("transpose", f"{LAYER}.3.self_attn.o_proj", "o_proj.weight is transposed")]),
    ("llama", "bfloat16", [("scale", f"{LAYER}.15.mlp", "1.01")]),
    ("gpt2", "float32", [("gelu", "transformer.h.2.mlp.act", "erf GELU, not tanh GELU")]),
    ("bert", "float32", [("gelu", "encoder.layer.4.intermediate", "tanh GELU, not erf GELU")]),
    (
        "llama",
        "bfloat16",
        [("rope base", f"{LAYER}.4.self_attn", "base is 10000"), ("scale", f"{LAYER}.22.mlp", "1.01")],
    ),
]
SECONDS, GIB = 20, 1


@functools.lru_cache(2)
def load(model, dtype, attention="eager"):
    import transformers

    kind = transformers.AutoModel if model == "bert" else transformers.AutoModelForCausalLM
    return kind.from_pretrained(MODELS[model][0], dtype=getattr(torch, dtype), attn_implementation=attention)


@functools.cache
def tokens(model, prompt):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS[model][0])
    return tokenizer(prompt, return_tensors="pt").input_ids[:, :TOKENS]


def hooked(model, run):
    """Each module's first output, for every call that `run` makes."""
    calls = collections.defaultdict(list)

    def keep(name, module, args, output):
        if torch.is_tensor(first := output[0] if isinstance(output, tuple) else output):
            calls[name].append(first)

    hooks = [module.register_forward_hook(functools.partial(keep, n)) for n, module in model.named_modules()]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return calls


def in_numpy(model, dtype, ids, slips=()):
    return MODELS[model][1](load(model, dtype), dtype, slips)(ids[0].tolist())


def with_sdpa(model, dtype, ids):
    return load(model, dtype, "sdpa")


def decoding(model, dtype, ids):
    port = load(model, dtype, "sdpa")

    def run():
        cache = None
        for token in ids.split(1, 1):
            cache = port(token, past_key_values=cache, use_cache=True).past_key_values

    return {name: torch.cat(steps, 1) for name, steps in hooked(port, run).items()}


@functools.lru_cache(1)
def onnx_session(dtype):
    """It gives the result of every node, under the graph's own names."""
    import huggingface_hub
    import onnx
    import onnxruntime
    from onnxruntime.transformers.float16 import convert_float_to_float16

    export = onnx.load(huggingface_hub.hf_hub_download(*ONNX_EXPORT))
    export = convert_float_to_float16(export) if dtype == "float16" else export
    given = {output.name for output in export.graph.output}
    names = [name for node in export.graph.node if node.op_type != "Constant" for name in node.output]
    export.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in given)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    return onnxruntime.InferenceSession(export.SerializeToString(), options, ["CPUExecutionProvider"])


def in_onnx(model, dtype, ids):
    session, given = onnx_session(dtype), ids.numpy()
    feed = {"input_ids": given, "attention_mask": given * 0 + 1, "token_type_ids": given * 0}
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


PORTS = {"numpy": in_numpy, "sdpa": with_sdpa, "decoding": decoding, "onnx": in_onnx}


def exists(model, dtype, port):
    """An encoder does not decode, and ONNX Runtime has no bfloat16 kernels for a CPU."""
    if port == "onnx":
        return model == "bert" and dtype != "bfloat16"
    return (model, port) != ("bert", "decoding")


def distance(x, y):
    return float((x - y).norm() / y.norm())


# Each takes the port's tensor, the model's in the same dtype, and the model's in a wider one.
RULES = {
    "Neuron 1.2": lambda got, own, wide: distance(got, wide) > 1.2 * distance(own, wide),
    "Neuron 1.5": lambda got, own, wide: distance(got, wide) > 1.5 * distance(own, wide),
    "SGLang": lambda got, own, wide: 1 - 2 * (got @ own) / (got @ got + own @ own) > 1e-3,
    "llama.cpp": lambda got, own, wide: distance(got, own) ** 2 > 1e-2,
}


@functools.lru_cache(1)
def own_runs(model, dtype, prompt):
    own, ids = load(model, dtype), tokens(model, prompt)
    wider = torch.float64 if dtype == "float32" else torch.float32
    weights = {name: weight.to(wider) for name, weight in own.named_parameters()}
    return hooked(own, lambda: own(ids)), hooked(own, lambda: torch.func.functional_call(own, weights, ids))


def by_rules(model, dtype, prompt, dump):
    """For each rule: whether it rejects the last tensor, and the first of all that it rejects."""
    runs, rejected = own_runs(model, dtype, prompt), {rule: [] for rule in RULES}
    for name, got in dump.items():
        flat = [torch.as_tensor(x).double().flatten() for x in (got, *(run[name][0] for run in runs))]
        for rule, rejects in RULES.items():
            rejected[rule] += [name] * bool(rejects(*flat))
    return {rule: (name in names, next(iter(names), None)) for rule, names in rejected.items()}


def check(port, model, dtype, ids):
    return ulprit.check_model(port, load(model, dtype), (ids,), raise_exception=False)


def honest(options):
    prompts, passes, alarms, in_band = itertools.cycle(PROMPTS), [], collections.defaultdict(list), []
    for model, dtype, port in itertools.product(options.models, options.dtypes, options.ports):
        reports = []
        for prompt in itertools.islice(prompts, options.prompts * exists(model, dtype, port)):
            made = PORTS[port](model, dtype, tokens(model, prompt))
            reports.append(report := check(made, model, dtype, tokens(model, prompt)))
            in_band += [abs(t.moved) <= t.band and t.near_tie for t in report._model.tokens]
            if not report.ok:
                print(f"{prompt!r}\n{report}")
            for rule, found in by_rules(model, dtype, prompt, made).items() if port == "numpy" else ():
                alarms[rule].append(found)
        if reports:
            passes += [report.ok for report in reports]
            good, judged = sum(passes[-len(reports) :]), len(reports[-1].outputs)
            print(f"{model:6} {dtype:9} {port:9} {good} of {len(reports)} pass; {judged} tensors", flush=True)
    print(f"Honest ports: {sum(passes)} of {len(passes)} pass.")
    print(
        f"Positions within the noise band and with no argmax beyond a tie: {sum(in_band)} of {len(in_band)}."
    )
    for rule, found in alarms.items():
        last, anywhere = sum(one[0] for one in found), sum(bool(one[1]) for one in found)
        print(f"{rule}: of {len(found)} NumPy ports, rejects {last} by the result, {anywhere} by any tensor")
    return all(passes)


def slips(options):
    scores, prompt = collections.Counter(), PROMPTS[0]
    cases = [case for case in SLIPS if case[0] in options.models]
    for model, dtype, made in cases:
        ids, layers = tokens(model, prompt), tuple(layer for _, layer, _ in made)
        dump = in_numpy(model, dtype, ids, {slip[:2] for slip in made})
        report = check(dump, model, dtype, ids)
        evidence = [diagnosis.evidence for diagnosis in report.diagnoses]
        placed = report.layers == layers
        named = len(evidence) == len(made) and all(s[2] in e for s, e in zip(made, evidence, strict=True))
        scores.update({"found": report.verdict == "bug", "placed": placed, "named": named})
        print(f"{' and '.join(slip[0] for slip in made):20} {report.summary}", flush=True)
        if not (placed and named):
            print(report)
        for rule, (last, first) in by_rules(model, dtype, prompt, dump).items():
            scores.update({(rule, 0): last, (rule, 1): bool(first)})
            scores[rule, 2] += (
                len(layers) == 1 and first is not None and f"{layers[0]}.".startswith(f"{first}.")
            )
    print(
        f"Of {len(cases)} ports with slips, ulprit finds {scores['found']}, places {scores['placed']}, ",
        end="",
    )
    print(f"and names {scores['named']}.")
    for rule in RULES:
        last, anywhere, placed = (scores[rule, column] for column in range(3))
        print(f"{rule}: finds {last} by the result and {anywhere} by any tensor, and places {placed}.")
    return scores["placed"] == scores["named"] == len(cases)


def resident(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 2**20


def measure_cost():
    ids = tokens("llama", PROMPTS[0])
    dump = in_numpy("llama", "bfloat16", ids)
    # This resets the peak.
    Path("/proc/self/clear_refs").write_text("5")
    before, wall, cpu = resident("VmRSS"), time.perf_counter(), time.process_time()
    report = check(dump, "llama", "bfloat16", ids)
    wall, cpu, grown = time.perf_counter() - wall, time.process_time() - cpu, resident("VmHWM") - before
    print(
        f"SmolLM2, {ids.shape[1]} tokens, {len(report.outputs)} tensors: {wall:.1f} s ({cpu:.1f} s of CPU), ",
        end="",
    )
    print(f"{grown:.2f} GiB beyond the model. The targets are {SECONDS} s and {GIB} GiB.")
    return report.ok and wall <= SECONDS and grown <= GIB


def cost(options):
    script = "import sys, models; sys.exit(not models.measure_cost())"
    return not subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parent).returncode


def main():
    parts = {part.__name__: part for part in (honest, slips, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--prompts", type=int, default=1)
    for name, choices in (("models", MODELS), ("dtypes", DTYPES), ("ports", PORTS)):
        parser.add_argument(f"--{name}", nargs="+", choices=choices, default=list(choices))
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"there is no part {min(unknown)}")
    met = [parts[name](options) for name in options.parts or parts]
    return not all(met)


if __name__ == "__main__":
    sys.exit(main())
