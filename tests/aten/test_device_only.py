"""Every op that only a device has, by PyTorch's own list, has a formula or a reason."""

from pathlib import Path

import pytest
import torch
import torchgen
from torch._decomp import decomposition_table

from ulprit._aten import ops, schemas, trace

DEVICES = {"CUDA", "MPS", "XPU"}


@pytest.fixture(scope="module")
def device_only():
    yaml = pytest.importorskip("yaml")
    path = Path(torchgen.__path__[0], "packaged", "ATen", "native", "native_functions.yaml")
    entries = {e["func"].partition("(")[0]: e for e in yaml.load(path.read_text("utf-8"), yaml.CSafeLoader)}
    found = []
    for title, entry in entries.items():
        listed = [
            *entry.get("dispatch", ()),
            *entries.get(entry.get("structured_delegate"), {}).get("dispatch", ()),
        ]
        name, _, overload = title.partition(".")
        if DEVICES & {key.strip() for keys in listed for key in keys.split(",")}:
            op = schemas.describe(getattr(getattr(torch.ops.aten, name), overload or "default"))
            found += [op] * (not op.on_host)
    return found


def test_each_has_a_formula_or_a_reason(device_only):
    assert len(device_only) > 80
    covered = [op for op in device_only if op.rule.formula or op.overload in decomposition_table]
    assert not sorted({op.name for op in device_only if op not in covered and not op.rule.device_only})


def test_a_reason_fits_one_line_of_a_report():
    reasons = {rule.device_only for rule in ops.TABLE} - {None}
    # An audit cuts a reason at its first bracket.
    assert not [reason for reason in reasons if len(reason) > 100 or "(" in reason or reason.endswith(".")]


def test_a_recorded_op_of_a_device_is_run_again_by_its_formula():
    q, k, v = torch.randn(3, 1, 2, 8, 16, generator=torch.Generator().manual_seed(0)).half()
    arguments = {name: {"tensor": i} for i, name in enumerate(("query", "key", "value"))} | {"scale": 0.2}
    [got] = trace.replay("aten._scaled_dot_product_flash_attention.default", arguments, (), [q, k, v])
    exact = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), scale=0.2)
    assert got.dtype == torch.float16 and torch.allclose(got.double(), exact, rtol=2**-10, atol=1e-6)
