"""Honest ports pass; a slip is placed in its module and named."""

import copy
import pickle

import pytest
import torch
from model_support import IDS, hooked, judged, llama, numpy_dump, only
from torch import nn

import ulprit

ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.0.mlp"


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_numpy_port_passes_and_says_what_it_could_have_seen(dtype):
    model = llama(getattr(torch, dtype))
    dump = numpy_dump(model, dtype)
    report = ulprit.check_model(dump, model, (IDS,))
    assert report.ok and report.layers == () and {output.name for output in report.outputs} == set(dump)
    assert all(0 < output.resolution < 0.02 for output in report.outputs)
    assert "could have seen" in str(report) and f"{MLP}: " in str(report)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_attention_passes_against_eager(dtype):
    assert judged(llama(dtype, 1, fused=True), llama(dtype, 1)).ok


def test_a_port_in_a_narrower_dtype_is_held_to_that_dtype():
    model = llama(torch.float32, 1)
    for port in (llama(torch.float16, 1), numpy_dump(model, "float16")):
        report = judged(port, model)
        assert report.ok and "cast to float16" in str(report)


def test_tables_that_are_cast_with_the_module_pass_with_a_warning():
    model = llama(torch.float32, 1)
    report = judged(copy.deepcopy(model).bfloat16(), model, (IDS, 2000))
    assert report.ok and "tables cast too" in str(report)


def test_a_finer_port_passes_and_is_told_how_to_sharpen_the_check():
    model = llama(depth=1)
    report = judged(numpy_dump(model, "float32"), model)
    assert report.ok and "pass the model in float32" in str(report)


class Decoding(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, ids):
        cache = {}
        steps = [self.inner(ids[:, i : i + 1], i, cache)["logits"] for i in range(ids.shape[1])]
        return {"logits": torch.cat(steps, 1)}


def test_cached_decoding_passes_against_prefill():
    report = judged(Decoding(llama(depth=1)), llama(depth=1))
    assert report.ok and "Joined from 12 calls" in str(report) and len(report.outputs) > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("slip", "layer", "words"),
    [
        ("rope base", ATTENTION, "RoPE's base is 10000, not 100000"),
        ("rope style", ATTENTION, "RoPE's style"),
        ("mask", ATTENTION, "off by one"),
        ("head map", ATTENTION, "GQA"),
        ("transpose", f"{ATTENTION}.q_proj", "q_proj.weight is transposed"),
        ("transpose", f"{ATTENTION}.o_proj", "o_proj.weight is transposed"),
        ("scale", MLP, "1.01"),
    ],
)
def test_a_slip_is_placed_and_named(slip, layer, words):
    model = llama()
    report = judged(numpy_dump(model, slips={(slip, layer)}), model)
    assert report.verdict == "bug" and report.layers == (layer,) and layer in report.summary
    assert words in report.diagnoses[0].evidence


@pytest.mark.slow
def test_a_second_fault_shows_behind_the_first_and_the_error_pickles():
    model = llama()
    with pytest.raises(ulprit.CheckError) as raised:
        ulprit.check_model(numpy_dump(model, slips={("mask", ATTENTION), ("scale", MLP)}), model, (IDS,))
    report = pickle.loads(pickle.dumps(raised.value)).report
    assert report.layers == (MLP, ATTENTION) and report.to_dict()["layers"] == [MLP, ATTENTION]
    assert report.causes == ("wrong-scale", "wrong-region") and str(report) == str(raised.value)


def test_the_gelu_variant_is_placed_and_named_in_float32():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 8))
    port = copy.deepcopy(model)
    port[1].approximate = "tanh"
    report = judged(port, model, (torch.randn(8, 32),))
    assert report.layers == ("1",) and "tanh GELU, not erf GELU" in str(report)


@pytest.mark.slow
def test_logits_alone_are_judged_and_the_report_says_how_far_back_the_fault_may_be():
    model = llama()
    assert judged({"logits": numpy_dump(model)["lm_head"]}, model).ok
    report = judged({"logits": numpy_dump(model, slips={("mask", ATTENTION)})["lm_head"]}, model)
    assert report.verdict == "bug" and "or before it" in report.summary


@pytest.mark.slow
def test_without_the_residual_stream_later_layers_are_not_blamed():
    model = llama()
    dump = only(numpy_dump(model, slips={("mask", "model.layers.0.self_attn")}), ".mlp", "lm_head")
    report = judged(dump, model)
    assert report.layers == (MLP,) and "may only inherit" in str(report)


def test_a_tensor_that_the_port_changes_between_modules_is_a_fault():
    model = llama(depth=1)
    dump = only(hooked(model, IDS), "post_attention_layernorm", "down_proj", ".mlp")
    dump[MLP] = dump[MLP] * 1.02
    assert judged(dump, model).layers == (MLP,)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(32, 64), nn.Linear(32, 64)

    def forward(self, x):
        return self.first(x) + self.second(x)


def test_a_fused_kernel_may_go_on_with_more_than_it_dumped():
    torch.manual_seed(0)
    model, x = Gated().bfloat16(), torch.randn(16, 32).bfloat16()
    wide = hooked(copy.deepcopy(model).float(), x.float())
    dump = {name: value.bfloat16() for name, value in (wide | {"output": sum(wide.values())}).items()}
    report = judged(dump, model, (x,))
    assert report.ok and "wider values than were dumped" in str(report)
    assert judged(dump | {"output": dump["output"] * 1.01}, model, (x,)).verdict == "bug"


def test_the_model_its_arguments_and_the_generators_are_left_alone():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.ReLU(inplace=True), nn.Linear(8, 8), nn.BatchNorm1d(8)), torch.randn(16, 8)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    assert judged(copy.deepcopy(model), model, (x,)).ok
    ulprit.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())


def test_a_random_model_is_inconclusive():
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout())
    report = judged(copy.deepcopy(model), model, (torch.randn(16, 8),))
    assert report.verdict == "inconclusive" and "random" in str(report)
