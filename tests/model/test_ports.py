"""Ports that are modules, and models that take decisions."""

import copy

import pytest
import torch
from model_support import IDS, hooked, judged, llama
from torch import nn

PROJECTION = "model.layers.0.mlp.up_proj"


def test_a_quantised_weight_is_called_that():
    port = llama(depth=1)
    weight = port.get_submodule(PROJECTION).weight.data
    step = weight.abs().max() / 7
    weight.copy_((weight / step).round() * step)
    report = judged(port, llama(depth=1))
    assert report.layers == (PROJECTION,) and "load its dequantised weights" in str(report)


@pytest.mark.slow
def test_a_compiled_port_is_judged_layer_by_layer():
    port = llama(depth=1)
    torch.compiler.reset()
    assert len(judged(torch.compile(port, backend="aot_eager"), llama(depth=1)).outputs) > 10
    port.get_submodule(PROJECTION).weight.data *= 1.05
    assert judged(torch.compile(port, backend="aot_eager"), llama(depth=1)).layers == (PROJECTION,)


def test_autocast_passes():
    class Autocast(type(llama(depth=1))):
        def forward(self, ids):
            with torch.autocast("cpu", torch.bfloat16):
                return super().forward(ids)

    model, port = llama(torch.float32, 1), Autocast(depth=1)
    port.load_state_dict(model.state_dict())
    assert judged(port, model).ok


def test_a_result_of_another_shape_is_a_bug():
    model = nn.Sequential(nn.Linear(8, 8))
    report = judged(nn.Sequential(nn.Linear(8, 5)), model, (torch.ones(4, 8),))
    assert report.verdict == "bug" and "4 x 5" in report.summary


class Router(nn.Linear):
    def forward(self, x):
        scores, chosen = super().forward(x).float().softmax(-1).topk(2)
        return (scores / scores.sum(-1, keepdim=True)).to(x.dtype), chosen


class WideRouter(Router):
    """It does not round its logits, and so settles near ties otherwise."""

    def forward(self, x):
        scores, chosen = (x.float() @ self.weight.float().T + self.bias.float()).softmax(-1).topk(2)
        return (scores / scores.sum(-1, keepdim=True)).to(x.dtype), chosen


class Experts(nn.ModuleList):
    def forward(self, x, weights, chosen):
        result = torch.zeros_like(x)
        for number, expert in enumerate(self):
            rows, slots = torch.where(chosen == number)
            result.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return result


class Mixture(nn.Module):
    def __init__(self, router=Router):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.experts = router(32, 4), Experts(nn.Linear(32, 32) for _ in range(4))
        self.gate.bias.data += 8
        self.bfloat16()

    def forward(self, x):
        return x + self.experts(x, *self.gate(x))


@pytest.mark.slow
@pytest.mark.parametrize("dumped", [("gate", "experts"), ("experts",)])
def test_a_routers_near_ties_are_decisions(dumped):
    model, port, x = Mixture(), Mixture(WideRouter), torch.randn(64, 32).bfloat16()
    assert (model.gate(x)[1].sort().values != port.gate(x)[1].sort().values).any()
    assert judged({name: hooked(port, x)[name] for name in dumped}, model, (x,)).ok
    wrong = copy.deepcopy(port)
    wrong.experts[0], wrong.experts[1] = wrong.experts[1], wrong.experts[0]
    assert judged({name: hooked(wrong, x)[name] for name in dumped}, model, (x,)).layers == ("experts",)


@pytest.mark.slow
def test_a_wrong_choice_of_expert_is_the_routers_fault():
    model, port, x = Mixture(), Mixture(), torch.randn(64, 32).bfloat16()
    port.gate.register_forward_hook(lambda module, args, out: (out[0], (out[1] + 1) % 4))
    assert judged(port, model, (x,)).layers == ("gate",)


def test_the_noise_band_holds_an_honest_port_and_not_a_wrong_one():
    model = llama(depth=1)
    honest = judged(llama(depth=1, fused=True), model)
    assert len(honest._model.tokens) == IDS.numel() and "within it everywhere" in str(honest)
    wide = llama(depth=1).float()(IDS)["logits"].log_softmax(-1)
    own = model(IDS)["logits"].float().log_softmax(-1)
    spread = float((wide - own).detach().square().mean().sqrt())
    assert all(2 * spread < token.band < 20 * spread for token in honest._model.tokens)


def test_a_differing_argmax_is_a_near_tie_or_not():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 50)).bfloat16()
    ids = torch.arange(8)
    model[1].bias.data[:2], model[1].weight.data[1] = 9, model[1].weight[0]
    logits = model(ids).detach()
    logits[2, 1] *= 1 + 2**-7
    logits[5, 7] = 20
    text = str(judged({"1": logits}, model, (ids,)))
    assert "differs at 2 of 8 positions" in text
    assert "At position 2 the port picks token 1" in text and "a near tie." in text
    assert "At position 5 the port picks token 7" in text and "more than rounding explains" in text
