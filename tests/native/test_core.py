"""The native core's decoding, and its checks of what it is given. Needs no framework."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ulprit import _native, formats
from ulprit._compare import values

FLOAT32 = formats.get("float32")
PLAN = values.plan(FLOAT32, False, FLOAT32, False)


def decode(core, codes, format, nibble=0):
    out = np.full(codes.shape, 123.0)
    core.decode(codes, _native.codec(format, nibble), out)
    return out


@pytest.mark.parametrize("name", [name for name in formats.names() if not formats.get(name).packed])
@pytest.mark.parametrize("order", "<>")
def test_decode_agrees_with_the_casts_of_numpy(native_core, name, order):
    format = formats.get(name)
    dtype = np.dtype(getattr(ml_dtypes, name, None) or {"tf32": "float32"}.get(name, name))
    sample = np.random.default_rng(0).integers(0, 2 ** (8 * dtype.itemsize), 140_001, np.uint64)
    codes = (np.arange(2**format.bits) if format.bits <= 16 else sample).astype(f"u{dtype.itemsize}")
    with np.errstate(invalid="ignore"):
        wanted = codes.view(dtype).astype(np.float64)
    codes = codes.astype(codes.dtype.newbyteorder(order))
    for part in (slice(None), slice(1, None), slice(0), slice(7), slice(9)):
        found = decode(native_core, codes[part], format)
        assert_array_equal(found, wanted[part])
        assert_array_equal(np.signbit(found) | np.isnan(found), np.signbit(wanted[part]) | np.isnan(found))


def test_decode_reads_either_nibble(native_core):
    codes = np.arange(256, dtype=np.uint8)
    for nibble, part in enumerate((codes & 15, codes >> 4)):
        found = decode(native_core, codes, formats.get("float4_e2m1fn_x2"), nibble)
        assert_array_equal(found, part.view(ml_dtypes.float4_e2m1fn).astype(np.float64))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"out": np.zeros(7)}, "wrong size"),
        ({"out": np.zeros(9)}, "wrong size"),
        ({"out": np.zeros(8, np.float32)}, "wrong element type"),
        ({"out": np.zeros(8, ">f8")}, "wrong element type"),
        ({"out": np.zeros(16)[::2]}, "not contiguous"),
        ({"out": np.zeros(65, np.uint8)[1:].view(np.float64)}, "not aligned"),
        ({"out": np.frombuffer(bytes(64))}, "read-only"),
        ({"bits": np.zeros(16, np.uint32)[::2]}, "not contiguous"),
        ({"bits": np.zeros(8, np.uint16)}, "does not fit the format"),
        ({"codec": (-1, None)}, "unknown kind"),
        ({"codec": (len(_native.KINDS), None)}, "unknown kind"),
        ({"codec": [1, None]}, "a codec is a tuple"),
        (
            {
                "bits": np.zeros(8, np.uint8),
                "codec": (_native.KINDS.index("table"), np.zeros(255, np.float32)),
            },
            "wrong size",
        ),
    ],
)
def test_decode_checks_its_arguments(native_core, change, words):
    arguments = {"bits": np.zeros(8, np.uint32), "codec": _native.codec(FLOAT32), "out": np.zeros(8)} | change
    with pytest.raises(ValueError, match=words):
        native_core.decode(*arguments.values())


def plan(**changes):
    names = "codec form other_codec other_form precision smallest_normal lowest highest".split()  # noqa: SIM905
    return tuple((dict(zip(names, PLAN, strict=True)) | changes).values())


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"expected": np.zeros((4, 4), np.uint32)}, "differ in shape"),
        ({"expected": np.zeros((3, 4), np.uint32)}, "differ in shape"),
        ({"expected": np.zeros(12, np.uint32)}, "differ in shape"),
        ({"expected": np.zeros((0, 3), np.uint32)}, "differ in shape"),
        ({"actual": np.zeros((4, 3), np.uint16)}, "does not fit the format"),
        ({"plan": plan(form=values.COMPLEX)}, "axis of 2"),
        ({"plan": plan(form=values.COMPLEX), "actual": np.zeros((), np.uint32)}, "axis of 2"),
        ({"plan": plan(other_form=values.PACKED)}, "made of bytes"),
        ({"plan": plan(form=3)}, "unknown form"),
        ({"plan": plan(precision=54)}, "precision"),
        ({"plan": plan(precision=-1)}, "precision"),
        ({"plan": plan(smallest_normal=0.0)}, "smallest normal"),
        ({"atol": -1.0}, "negative or NaN"),
        ({"rtol": np.nan}, "negative or NaN"),
    ],
)
def test_compare_checks_its_arguments(native_core, change, words):
    zeros = np.zeros((4, 3), np.uint32)
    arguments = {
        "actual": zeros,
        "expected": zeros,
        "plan": PLAN,
        "atol": 0.0,
        "rtol": 0.0,
        "equal_nan": False,
        "brief": False,
    }
    assert native_core.compare(*arguments.values()) == (12, 0, 0, 0, 0, None)
    with pytest.raises(ValueError, match=words):
        native_core.compare(*(arguments | change).values())


def borrow(core, memory, **changes):
    arguments = {"address": memory.ctypes.data, "capacity": memory.nbytes, "offset": 2, "shape": (2, 3)}
    arguments |= {"strides": (5, 2), "itemsize": 4, "complex": False} | changes
    return core.borrow(memory, *arguments.values())


def test_borrow_gives_the_strided_view(native_core):
    memory = np.arange(12, dtype=np.uint32)
    assert_array_equal(borrow(native_core, memory), [[2, 4, 6], [7, 9, 11]])
    assert_array_equal(
        borrow(native_core, memory, shape=(2,), strides=(3,), complex=True), [[4, 5], [10, 11]]
    )
    assert np.asarray(borrow(native_core, memory, shape=(), strides=())) == 2
    assert np.asarray(borrow(native_core, memory, address=0, capacity=0, shape=(0, 3))).shape == (0, 3)
    with pytest.raises(BufferError):
        np.frombuffer(borrow(native_core, memory), np.uint8)


def test_borrowed_memory_lives_as_long_as_its_view(native_core):
    memory = np.arange(12, dtype=np.uint32)
    view, alive = np.asarray(borrow(native_core, memory)), weakref.ref(memory)
    del memory
    gc.collect()
    assert alive() is not None
    assert view[1, 2] == 11
    del view
    assert alive() is None


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"offset": 3}, "outside the storage"),
        ({"capacity": 47}, "outside the storage"),
        ({"shape": (3, 3)}, "outside the storage"),
        ({"strides": (6, 2)}, "outside the storage"),
        ({"complex": True}, "outside the storage"),
        ({"address": 0}, "outside the storage"),
        ({"offset": -1}, "negative"),
        ({"shape": (2, -3)}, "negative"),
        ({"strides": (5, -2)}, "negative"),
        ({"strides": (2**62, 2)}, "too large"),
        ({"strides": (2**60, 2**59)}, "too large"),
        ({"shape": (2**40, 2**40), "strides": (0, 0)}, "too large"),
        ({"strides": (5,)}, "one stride for each axis"),
        ({"shape": (1,) * 65, "strides": (1,) * 65}, "too many axes"),
        ({"itemsize": 3}, "1, 2, 4 or 8"),
    ],
)
def test_borrow_checks_every_size_and_stride(native_core, change, words):
    with pytest.raises(ValueError, match=words):
        borrow(native_core, np.arange(12, dtype=np.uint32), **change)


def test_the_thread_count_is_positive(native_core):
    with pytest.raises(ValueError, match="at least 1"):
        native_core.set_threads(0)
