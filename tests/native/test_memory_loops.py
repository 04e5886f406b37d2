"""The native loops that move and compare memory, the loop over rows' checks, and the host's threads."""

import subprocess
import sys

import numpy as np
import pytest

from ulprit import _native, formats

SIZES = [0, 1, 31, 2**18 + 5, 2**24 + 13]


@pytest.mark.parametrize("size", SIZES)
def test_a_copy_is_the_same_until_any_byte_differs(native_core, size):
    source, memory = np.random.default_rng(0).integers(0, 256, size, np.uint8), np.zeros(size + 6, np.uint8)
    target = memory[3:-3]
    native_core.copy_bytes(source, target)
    assert np.array_equal(source, target) and not memory[:3].any() and not memory[-3:].any()
    assert native_core.same_bytes(source, target) and not native_core.same_bytes(source, memory)
    for at in {0, size // 2, size - 1} if size else ():
        target[at] ^= 1
        assert not native_core.same_bytes(source, target)
        target[at] ^= 1


@pytest.mark.parametrize("size", [0, 1, 513, 2**21 + 3])
def test_a_fill_reaches_every_word_and_no_other(native_core, size):
    memory = np.zeros(size + 2, np.uint64)
    native_core.fill_words(memory[1:-1], 2**63 + 5)
    assert (memory[1:-1] == 2**63 + 5).all() and memory[0] == memory[-1] == 0


LOAD, RECALL, ADD = 0, 1, 2
SUM, STORE = 0, 2


@pytest.mark.parametrize(
    ("passes", "words"),
    [
        ((), "as long as a row"),
        (((4, STORE, 0, 0, ()),), "as long as a row"),
        (((5, SUM, 0, 0, ()),), "just the last pass stores"),
        (((5, STORE, 0, 0, ()),) * 2, "just the last pass stores"),
        (((5, 3, 0, 0, ()),), "an ending"),
        (((5, STORE, 0, -1, ()),), "no such register"),
        (((5, STORE, 0, 0, ((ADD, 0, 1, 10**6),)),), "no such register"),
        (((5, STORE, 0, 0, ((99, 0, 0, 0),)),), "no such op"),
        (((5, STORE, 0, 0, ((LOAD, 0, 1, 0),)),), "no such source"),
        (((6, SUM, 1, 0, ((LOAD, 0, 0, 0),)), (5, STORE, 0, 1, ())), "shorter than its pass"),
        (((5, STORE, 0, 0, ((RECALL, 0, 0, 0),)),), "no such pass"),
        (((4, SUM, 1, 0, ()), (5, STORE, 0, 0, ((RECALL, 0, 0, 0),))), "no such pass"),
    ],
)
def test_the_loop_over_rows_checks_its_program(native_core, passes, words):
    x, out = np.arange(15, dtype=np.float32).reshape(3, 5), np.empty((3, 5))
    sources = ((x, _native.codec(formats.get("float32"))),)
    native_core.run_rows(sources, (0.5,), ((5, STORE, 2, 2, ((LOAD, 1, 0, 0), (ADD, 2, 0, 1))),), out)
    assert np.array_equal(out, x + 0.5)
    with pytest.raises(ValueError, match=words):
        native_core.run_rows(sources, (), passes, out)
    with pytest.raises(ValueError, match="other rows"):
        native_core.run_rows(sources, (), passes, out[:2])


FORKED = """
import os, torch, ulprit
torch.set_num_threads(2)
x = torch.randn(1024, 4096).bfloat16()
budget, output = ulprit.budget(torch.tanh, (x,)), torch.tanh(x)
assert budget.judge(output).ok
if not (child := os.fork()):
    os._exit(int(ulprit.compare(output, output).ok is not True))
raise SystemExit(os.waitpid(child, 0)[1])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_does_not_wait_for_its_parents_threads(monkeypatch):
    monkeypatch.setenv("ULPRIT_NUM_THREADS", "2")
    subprocess.run([sys.executable, "-c", FORKED], check=True, timeout=120)
