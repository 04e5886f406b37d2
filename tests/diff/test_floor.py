"""A floor that fits the data: masks, labels, loud channels, factors, TF32 and the layers of a model."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from diff_support import X, changed, notes

from ulprit import formats

BF16 = ml_dtypes.bfloat16
RNG = np.random.default_rng(1)
A, W = RNG.standard_normal((64, 2048), np.float32), RNG.standard_normal((2048, 256), np.float32)


def in_tiles(x, w):
    return sum(x[:, k : k + 64] @ w[k : k + 64] for k in range(0, len(w), 64))


def test_masks_and_labels_of_8_bits(diff):
    causal = np.tril(np.ones((64, 64), "u1"))
    assert (
        diff.verdict(causal, np.tril(causal, -1)) == diff.verdict(causal, changed(causal, (0, 1), 1)) == "bug"
    )
    assert diff.verdict(np.eye(8, dtype=bool), np.zeros((8, 8), "u1")) == "bug"
    for classes in (5, 100):
        labels = (np.arange(9999) % classes).astype("u1")
        assert diff.verdict(labels, changed(labels, 2, 3)) == "inconclusive"
        assert diff.verdict(labels, changed(labels, 2, 3), "--atol", 1) == "rounding"
    for codes in (np.rint(X * 6).astype("i1"), np.rint(X * 30 + 128).astype("u1")):
        assert diff.verdict(codes, changed(codes, (0, 0), codes[0, 0] + 1)) == "rounding"


@pytest.mark.parametrize("fill", [-100, -1000, -1234, -5000, 1000, 777])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_a_fill_hides_no_sign_flip(diff, saved, fill, dtype):
    def filled(x):
        return saved(x=np.where(np.tri(*X.shape, dtype=bool), x, fill).astype(dtype))

    assert diff.verdict(filled(X), filled(-X)) in (["bug"] if fill < 0 else ["bug", "inconclusive"])
    assert diff.verdict(filled(X), filled(X * (1 + 2.0**-12))) == "rounding"
    if fill < 0:
        assert diff.verdict(filled(X), filled(changed(X, (9, 1), -X[9, 1]))) == "bug"


@pytest.mark.parametrize("transposed", [False, True])
def test_loud_channels_have_their_own_floor(diff, transposed):
    w = changed(W, (slice(None), [38, 147]), W[:, [38, 147]] * 100)
    a, b = A @ w, in_tiles(A, w)
    faults = [
        changed(b, (5, 6), b[5, 6] + 0.05),
        changed(b, (5, 38), b[5, 38] + 5),
        changed(b, (..., 7), b[:, 38]),
    ]
    verdicts = [diff.verdict(*((a.T, other.T) if transposed else (a, other))) for other in (b, *faults)]
    assert verdicts == ["rounding", "bug", "bug", "bug"]


@pytest.mark.parametrize("factor", [1.02, 1.05, 1.1, 0.9])
def test_a_clean_factor_beside_bfloat16_values(diff, factor):
    narrow = X.astype(BF16).astype(np.float32)
    for other in [narrow * np.float32(factor)] + [X * np.float32(factor)] * (factor != 1.02):
        result = diff(narrow, other)
        assert result["verdict"] == "bug" and f"times {factor}"[:9] in notes(result).replace("1.09", "1.1")


@pytest.mark.parametrize("rounding", ["nearest-even", "toward-zero"])
def test_tf32_is_named(diff, rounding):
    x, w = (formats.get("tf32").round(v.astype(float), rounding=rounding).astype(np.float32) for v in (A, W))
    result = diff(A @ W, x @ w)
    assert result["verdict"] == "bug" and "TF32 would explain" in notes(result)
    assert diff.verdict(A @ W, x @ w, "--dtype", "tf32") == "rounding"
    assert "TF32" not in notes(diff(A @ W, changed(x @ w, (0, 0), 99)))


def test_faults_of_that_size_are_not_called_tf32(diff):
    tanh = X / 2 * (1 + np.tanh(0.7978846 * (X + 0.044715 * X**3)))
    rows = RNG.standard_normal((len(X), 1), np.float32) * 3e-4
    pairs = [
        (X * scipy.special.ndtr(X), tanh),
        (X, X * 1.0003),
        (X, X + 3e-4),
        (X, X * (1 + rows)),
        (X, X + rows),
    ]
    pairs += [(A @ W, A.astype(BF16).astype(np.float32) @ W), (X, changed(X, 0, X[0] + X[1] * 3e-3))]
    for a, b in pairs:
        result = diff(a, b)
        assert result["verdict"] == "bug" and "TF32" not in notes(result)


def layers(multiply, fault=None):
    """Each layer amplifies the noise of the one before it."""
    rng, x, dumps = np.random.default_rng(2), A[:, :256], {}
    for index in range(14):
        x = np.tanh(multiply(x, rng.standard_normal((256, 256), np.float32) / 4))
        dumps[f"layers.{index}"] = x = fault(x) if fault and index == 2 else x
    return {**dumps, "head": x}


def test_layer_dumps(diff, saved):
    reference = saved(**layers(np.matmul))
    result = diff(reference, saved(**layers(in_tiles)))
    assert result["verdict"] == "inconclusive" and "check_model" in notes(result)
    assert [tensor["name"] for tensor in result["tensors"]] == ["head", *(f"layers.{i}" for i in range(14))]
    assert result["tensors"][-1]["max_abs"] > 20 * result["tensors"][-1]["atol"]
    for fault in (
        lambda x: x * 1.001,
        lambda x: x + 1e-3,
        lambda x: changed(x, (3, 4), 2),
        lambda x: x + A[:, -256:] / 99,
    ):
        result = diff(reference, saved(**layers(in_tiles, fault)))
        assert result["verdict"] == "bug" and result["summary"].startswith("layers.2 ")


def test_an_order_of_execution_is_kept(diff):
    def names(*given):
        return [tensor["name"] for tensor in diff(*[dict.fromkeys(given, X[0])] * 2)["tensors"]]

    assert names("q0", "k0", "q1", "k1") == ["q0", "k0", "q1", "k1"]
    assert names("h1", "h10", "h2") == ["h1", "h2", "h10"]
