"""Random programs, in which B spells some lines another way, and at most one line wrongly."""

import random

import pytest
from drift_support import drift, marked

# The line, an equivalent, and a near miss. `y` is the last value and `r` an earlier one.
LINES = [
    ("y @ w * 2", "y.flip(1) @ (w * 2).flip(0)", "y @ w.T * 2"),
    ("F.silu(y)", "y * y.sigmoid()", "y * (1.01 * y).sigmoid()"),
    ("F.gelu(y)", "0.5 * y * (1 + (y / 2**0.5).erf())", "F.gelu(y, approximate='tanh')"),
    ("y + r", "r.clone().add_(y)", "y + r.roll(1, 0)"),
    ("y / 3 + 1", "(y + 3) * (1 / 3)", "y * 0.333 + 1"),
    ("y.softmax(-1) * 64", "64 * (y - y.logsumexp(-1, True)).exp()", "y.softmax(0) * 64"),
    (
        "F.rms_norm(y, (64,), eps=1e-6)",
        "y / ((y * y).sum(-1, True) / 64 + 1e-6).sqrt()",
        "y / ((y * y).sum(-1, True) / 63 + 1e-6).sqrt()",
    ),
    ("y * r.tanh()", "(2 * r).expm1() / ((2 * r).exp() + 1) * y", "y * r.bfloat16().tanh()"),
    (
        "torch.cat([-y[:, 32:], y[:, :32]], 1)",
        "y.roll(32, 1) * (torch.arange(64) // 32 * 2 - 1)",
        "y.roll(32, 1)",
    ),
]


def program(seed, faulty):
    rng = random.Random(seed)
    fault, lines = rng.randrange(5) if faulty else None, ["y, r = x, w[:8] * 8"]
    for number in range(5):
        plain, equivalent, wrong = rng.choice(LINES)
        other = wrong if number == fault else rng.choice([plain, equivalent])
        lines.append(
            f"y, r = ({other} if B else {plain}), {rng.choice('yr')}" + "  # here" * (number == fault)
        )
    return "\n".join([*lines, "print(y)"])


@pytest.mark.parametrize("seed", range(6))
def test_equivalent_programs_are_rounding(tmp_path, seed):
    result = drift(tmp_path, program(seed, faulty=False))
    assert result.verdict == "rounding", str(result)


@pytest.mark.parametrize("seed", [6, 10, 14, 17, 25, 108])
def test_the_wrong_line_is_found(tmp_path, seed):
    result = drift(tmp_path, program(seed, faulty=True))
    assert result.verdict == "bug", str(result)
    assert result.first_beyond_rounding.location == marked(tmp_path), str(result)
