"""The forms in which a port's tensors arrive, and bad input."""

import functools

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import torch
from model_support import IDS, judged, llama, numpy_dump, only

import ulprit

AT = "model.layers.0"
MASK = frozenset({("mask", f"{AT}.self_attn")})
model = functools.cache(llama)


@functools.cache
def whole(slips=frozenset(), depth=1):
    return numpy_dump(model(depth=depth), slips=slips)


def few():
    return only(whole(), "embed_tokens", "self_attn", ".0", "lm_head")


def verdict(port, **options):
    return judged(port, model(depth=1), **options)


def raw_folder(dtype, folder, dump):
    for name, values in dump.items():
        values.astype(dtype).tofile(folder / f"{name}.bin")
    return folder


def npy_folder(folder, dump):
    for name, values in dump.items():
        np.save(folder / f"{name}.npy", values)
    return str(folder)


def in_file(name, write, folder, dump):
    write(dump, folder / name)
    return folder / name


def save_torch(dump, path):
    torch.save({name: torch.from_numpy(values).bfloat16() for name, values in dump.items()}, path)


@pytest.mark.parametrize(
    "write",
    [
        functools.partial(raw_folder, np.float32),
        functools.partial(raw_folder, ml_dtypes.bfloat16),
        npy_folder,
        functools.partial(in_file, "dump.safetensors", safetensors.numpy.save_file),
        functools.partial(in_file, "dump.npz", lambda dump, path: np.savez(path, **dump)),
        functools.partial(in_file, "dump.pt", save_torch),
    ],
    ids=["raw float32", "raw bfloat16", "npy", "safetensors", "npz", "pt"],
)
def test_dumps_on_disk(write, tmp_path):
    report = verdict(write(tmp_path, few()))
    assert report.ok and {output.name for output in report.outputs} == set(few())


@pytest.mark.parametrize(("digits", "expected"), [("%.9g", "rounding"), ("%.1f", "inconclusive")])
def test_printed_values_need_enough_digits(digits, expected, tmp_path):
    np.savetxt(tmp_path / "lm_head.txt", whole()["lm_head"], digits)
    report = verdict(tmp_path / "lm_head.txt")
    assert report.verdict == expected and ("too few digits" in str(report)) != report.ok


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (np.transpose, "Transposed"),
        (np.ravel, "Flat"),
        (lambda x: np.pad(x, ((0, 4), (0, 27))), "Padded"),
        (lambda x: np.pad(x, ((4, 0), (0, 0))), "at the start"),
        (lambda x: x[-1], "last position"),
    ],
)
def test_another_layout_is_recognised_and_said(change, said):
    dump = only(whole(), "embed_tokens", ".0", "model.norm")
    report = verdict(dump | {"lm_head": change(whole()["lm_head"])})
    assert report.ok and said in str(report) and "Without the batch axis" in str(report)
    assert not verdict(dump | {"lm_head": change(whole()["lm_head"] * 1.5)}).ok


def test_fused_projections_are_cut_apart():
    dump = dict(whole())
    dump["qkv"] = np.concatenate([dump.pop(f"{AT}.self_attn.{name}_proj") for name in "qkv"], -1)
    report = verdict(dump)
    assert report.ok and f"qkv[..., 64:96] is {AT}.self_attn.k_proj" in str(report)


def renamed(dump):
    words = {
        "model.layers.": "blk.",
        "self_attn": "att",
        "mlp": "ffn",
        "model.": "",
        "lm_head": "result_output",
    }
    return {
        functools.reduce(lambda s, w: s.replace(*w), words.items(), name) + "-f": x
        for name, x in dump.items()
    }


def test_names_go_through_a_mapping():
    report = verdict({"x": whole()[AT], "y": whole()["lm_head"]}, names={"x": AT, "y": "lm_head"})
    assert report.ok and f"x is {AT}." in str(report)


def test_other_names_are_matched_by_value_and_the_matching_is_shown():
    report = verdict(renamed(few()))
    assert report.ok and f"blk.0.att-f is {AT}.self_attn, matched by value" in str(report)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "layer"),
    [("mask", f"{AT}.self_attn"), ("transpose", "model.layers.1.self_attn.q_proj"), ("scale", f"{AT}.mlp")],
)
@pytest.mark.parametrize("numbered", [False, True])
def test_a_wrong_tensor_is_matched_by_value_too(slip, layer, numbered):
    dump = whole(frozenset({(slip, layer)}), depth=2)
    dump = {f"t{n:03}": x for n, x in enumerate(dump.values())} if numbered else renamed(dump)
    assert judged(dump, model(depth=2)).layers == (layer,)


def test_a_tensor_that_was_not_judged_is_listed_and_is_no_pass():
    report = verdict(few() | {f"{AT}.mpl": np.random.default_rng(0).normal(size=(12, 7))})
    assert report.verdict == "inconclusive" and f"{AT}.mpl" in report.summary
    assert f"The nearest: {AT}.mlp" in str(report) and f"{AT}.mpl" not in [o.name for o in report.outputs]


def test_the_arguments_may_be_in_the_dump():
    report = verdict(few() | {"tokens": IDS})
    assert report.ok and "the model is given those values: tokens" in str(report)


def test_a_dump_that_stops_early_says_so():
    assert "result was not judged" in str(verdict(only(whole(), "embed_tokens", "input_layernorm")))


@pytest.mark.parametrize(
    ("port", "options", "words"),
    [
        ({"lm_haed": np.ones((3, 5))}, {}, r"(?s)None of the port's 1 tensor.*lm_haed.*nearest: lm_head"),
        ({}, {}, "no tensor"),
        ({"lm_head": "text"}, {}, "lm_head: it is a str"),
        ({"lm_head": np.ones((12, 96))}, {}, "lm_head is 12 x 96, but .* is 1 x 12 x 101. The nearest .*mlp"),
        ({"lm_head": np.ones((5, 101))}, {}, "same arguments"),
        ({"x": np.ones(3)}, {"names": {"x": "model.layer.0"}}, f"'model.layer.0'.*The nearest: {AT}"),
        ({"out": np.ones(3)}, {"names": {"outs": AT}}, "'outs'.*The nearest: out"),
        ({"x": np.ones(3)}, {"names": [AT]}, "names maps"),
        ("missing.npz", {}, "missing.npz: there is no such file"),
        (len, {}, "port must be"),
    ],
)
def test_bad_input_is_named(port, options, words):
    with pytest.raises(ulprit.UsageError, match=words):
        verdict(port, **options)


def test_the_model_must_be_a_module():
    with pytest.raises(ulprit.UsageError, match="model must be"):
        ulprit.check_model({}, torch.relu, (IDS,))


@pytest.mark.parametrize("seed", range(6))
def test_a_product_is_not_taken_for_the_same_with_a_small_bias(seed):
    torch.manual_seed(seed)
    layer, x = torch.nn.Linear(64, 256).half(), torch.randn(64, 64).half()
    layer.bias.data *= 2e-3
    product = x.float() @ layer.weight.detach().float().T
    dump = {"product": product.half(), "sum": (product + layer.bias.detach()).half()}
    report = judged(dump, torch.nn.Sequential(layer), (x,))
    assert report.verdict != "bug" and [output.name for output in report.outputs] == ["sum"]
