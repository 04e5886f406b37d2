"""The ops that only a device has, as references and under an audit. Needs a GPU or the stand-in."""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import ulprit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a device")
BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def randn(*shape, dtype=torch.float16):
    return torch.randn(*shape).to("cuda", dtype)


def assert_exact_and_sharp(plain, fused, *args, **options):
    """`plain` is the same mathematics in other ops, so it tests the formula, and not only the plumbing."""
    # The stand-in has no cuDNN for a kernel's recurrent layers. A reference must do without by itself.
    ulprit.check(torch.backends.cudnn.flags(enabled=False)(fused), fused, args, **options)
    ulprit.check(plain, fused, args, **options)
    assert ulprit.check(lambda *a: plain(*a) * 1.03, fused, args, raise_exception=False).verdict == "bug"


def attention(backend, **options):
    def attend(q, k, v, mask=None):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, mask, **options)

    return attend


def plain_attention(q, k, v, mask=0):
    scores = q.double() @ k.double().mT / math.sqrt(q.shape[-1]) + mask
    return (scores.softmax(-1) @ v.double()).to(q.dtype)


def causal(rows, columns):
    return torch.full((rows, columns), -math.inf, device="cuda").triu(1 + columns - rows)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attention_and_its_gradients(backend):
    """40 rows are no multiple of the memory-efficient kernel's padding."""
    args = [randn(1, 2, 40, 64) for _ in range(3)]
    fused = attention(backend, is_causal=True)
    assert_exact_and_sharp(lambda *a: plain_attention(*a, causal(40, 40)), fused, *args, gradients=True)


def test_the_gradient_of_an_attention_bias():
    args = [*(randn(1, 2, 16, 32, dtype=torch.float32) for _ in range(3)), randn(16, 16, dtype=torch.float32)]
    ulprit.check(plain_attention, attention(SDPBackend.EFFICIENT_ATTENTION), args, gradients=True)


def test_flash_attention_masks_from_the_last_key():
    def flash(q, k, v):
        return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True)[0]

    args = randn(1, 2, 8, 64), randn(1, 2, 24, 64), randn(1, 2, 24, 64)
    assert_exact_and_sharp(lambda *a: plain_attention(*a, causal(8, 24)), flash, *args)


def test_attention_with_dropout_is_refused():
    fused = attention(SDPBackend.FLASH_ATTENTION, dropout_p=0.5)
    report = ulprit.check(fused, fused, [randn(1, 2, 8, 64)] * 3, raise_exception=False)
    assert report.verdict == "inconclusive" and ("dropout" in str(report) or "random" in str(report))


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_audit_judges_attention_in_parts(backend):
    q = randn(2, 4, 72, 64, dtype=torch.bfloat16).requires_grad_()
    with ulprit.audit(ops=["*attention*"]) as audit:
        attention(backend, is_causal=True)(q, q, q).backward(torch.randn_like(q))
    assert audit.ok and audit.to_dict()["judged"] == 2, audit


def test_products_with_an_out_dtype():
    a, b, c = randn(2, 8, 64), randn(2, 64, 8), randn(8, 8, dtype=torch.float32)
    wide = torch.float32
    assert_exact_and_sharp(lambda a, b: a.float() @ b.float(), lambda a, b: torch.bmm(a, b, wide), a, b)
    assert_exact_and_sharp(lambda a, b: a.float() @ b.float(), lambda a, b: torch.mm(a, b, wide), a[0], b[0])
    assert_exact_and_sharp(
        lambda a, b: c + a.float() @ b.float(), lambda a, b: torch.addmm(c, a, b, wide), a[0], b[0]
    )


def test_a_product_with_packed_int4_weights():
    codes = torch.randint(0, 16, (64, 256), dtype=torch.uint8, device="cuda")
    scales = randn(8, 64, 2, dtype=torch.bfloat16)

    def fused(x):
        packed = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 2)
        return torch._weight_int4pack_mm(x, packed, 32, scales)

    def plain(x):
        scale, zero = scales.float().repeat_interleave(32, 0).unbind(-1)
        return (x.float() @ ((codes.T.float() - 8) * scale + zero)).to(x.dtype)

    assert_exact_and_sharp(plain, fused, randn(8, 256, dtype=torch.bfloat16))


@pytest.mark.filterwarnings("ignore:PyTorch was compiled without cuDNN")
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_recurrent_layers_and_their_gradients(kind, dtype):
    layer = kind(8, 16).to(dtype)
    exact, layer = copy.deepcopy(layer).double(), layer.cuda()

    def on_host(x):
        return exact(x.cpu().double())[0].to(x)

    assert_exact_and_sharp(on_host, lambda x: layer(x)[0], randn(3, 8, 8, dtype=dtype), gradients=True)
    with ulprit.audit(ops=["*cell*"]) as audit, torch.backends.cudnn.flags(enabled=False):
        layer(randn(1, 8, 8, dtype=dtype))[0].sum().backward()
    assert audit.ok and audit.to_dict()["judged"] == 2, audit


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("library", ["cudnn", "miopen"])
def test_batch_norms_and_their_running_statistics(library, training):
    if not hasattr(torch.ops.fakecuda, "fault") and (library == "miopen") != bool(torch.version.hip):
        pytest.skip("this GPU has the other library")
    x, weight, bias, mean = randn(6, 4, 5, 5, dtype=torch.float32), *randn(3, 4, dtype=torch.float32).clone()
    op = getattr(torch, f"{library}_batch_norm")
    assert_exact_and_sharp(
        lambda x, mean, var: torch.native_batch_norm(x, weight, bias, mean, var, training, 0.1, 1e-5)[0],
        lambda x, mean, var: op(x, weight, bias, mean, var, training, 0.1, 1e-5)[0],
        x,
        mean.clone(),
        mean.square() + 1,
    )
    ulprit.check(
        lambda x: torch.native_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0],
        lambda x: op(x, weight, bias, None, None, True, 0.1, 1e-5)[0],
        (x,),
        gradients=True,
    )


def test_an_op_with_no_formula_gives_its_reason():
    def fused(x, w):
        return torch.cudnn_convolution_relu(x, w, None, (1, 1), (0, 0), (1, 1), 1)

    args = randn(1, 4, 8, 8), randn(4, 4, 3, 3)
    report = ulprit.check(fused, fused, args, raise_exception=False)
    with ulprit.audit() as audit:
        fused(*args)
    for verdict, text in ((report.verdict, report.summary), (audit.verdict, audit.unjudged[0].reason)):
        assert verdict == "inconclusive" and "Call F.conv2d" in text and len(text) < 250
