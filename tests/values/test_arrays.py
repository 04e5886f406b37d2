"""The adapters from each framework's arrays to bits."""

import gc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal
from torch._subclasses.fake_tensor import FakeTensorMode

from ulprit import UsageError
from ulprit._values import arrays as _arrays

SHARED = [
    *("float64", "float32", "float16", "bfloat16", "bool", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
]
VALUES = np.array([[1, 2, 4], [8, 16, 32]])


def numpy_array(name):
    return VALUES.astype(getattr(ml_dtypes, name, None) or name)


def numbers(array):
    values = array.values()
    return values[..., 0] + 1j * values[..., 1] if array.complex else values


@pytest.mark.parametrize("name", SHARED)
def test_each_framework_gives_the_same_bits(name):
    source = numpy_array(name)
    tensor = torch.tensor(VALUES).to(getattr(torch, name))
    with jax.enable_x64():
        arrays = [_arrays.as_array(value) for value in (source, tensor, jnp.asarray(source))]
    for array in arrays:
        assert (array.dtype_name, array.shape) == (name, (2, 3))
        assert array.bits.tobytes() == source.tobytes()
        assert_array_equal(numbers(array), VALUES != 0 if name == "bool" else VALUES)
    assert _arrays.torch_dtype(source.dtype) is tensor.dtype
    copy = _arrays.to_torch(source[::-1])
    assert (copy.dtype, copy.is_contiguous()) == (tensor.dtype, True)
    assert _arrays.as_array(copy).bits.tobytes() == source[::-1].tobytes()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.complex64])
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.permute(2, 0, 1),
        lambda x: x[1:, ::2, 3],
        lambda x: x[1, 2, 3],
        lambda x: x[:, :0],
        lambda x: x[0, :, :1].expand(2, 4, 5),
        lambda x: x.unfold(2, 3, 1),
        lambda x: x.diagonal(1),
    ],
)
def test_views_of_a_tensor_are_read_in_place(native_core, dtype, view):
    tensor = view(torch.arange(60.0).reshape(3, 4, 5).to(dtype))
    array = _arrays.as_array(tensor)
    assert_array_equal(numbers(array), tensor.to(torch.complex128).numpy())
    assert not tensor.numel() or array.bits.ctypes.data == tensor.data_ptr()


@pytest.mark.parametrize("dtype", [">f2", ">f4", ">i8", ">c8", "<c16"])
def test_numpy_views_are_read_in_place_in_either_byte_order(dtype):
    source = np.arange(24).reshape(4, 6).astype(dtype)[::-1, ::-2].T
    array = _arrays.as_array(source)
    assert np.shares_memory(array.bits, source)
    assert_array_equal(numbers(array), source)


def test_lazy_conjugation_and_negation_are_applied():
    tensor = torch.tensor([1 + 2j, 3 - 4j])
    assert tensor.conj().imag.is_neg()
    assert_array_equal(numbers(_arrays.as_array(tensor.conj())), [1 - 2j, 3 + 4j])
    assert_array_equal(numbers(_arrays.as_array(tensor.conj().imag)), [-2, 4])


def test_other_layouts_are_made_dense():
    dense = torch.eye(3)
    for tensor in (dense.to_sparse(), dense.to_sparse_csr(), dense.to_mkldnn()):
        assert_array_equal(numbers(_arrays.as_array(tensor)), np.eye(3))


def test_packed_fp4_keeps_its_stored_shape():
    array = _arrays.as_array(torch.tensor([[0x21, 0xF7]], dtype=torch.uint8).view(torch.float4_e2m1fn_x2))
    assert array.shape == (1, 2)
    assert_array_equal(array.values(), [[0.5, 1, 6, -6]])


@pytest.mark.parametrize(
    ("value", "name"),
    [
        (True, "bool"),
        (3, "int64"),
        (2**63, "uint64"),
        (0.5, "float64"),
        (1j, "complex128"),
        (np.float16(2), "float16"),
    ],
)
def test_numbers(value, name):
    array = _arrays.as_array(value)
    assert (array.dtype_name, array.shape, numbers(array)) == (name, (), value)


def test_a_tensor_is_left_as_it_was():
    tensor = torch.ones(4, requires_grad=True)
    _arrays.as_array(tensor)
    assert (tensor.requires_grad, tensor._version) == (True, 0)
    assert tensor.untyped_storage().resizable()
    with torch.inference_mode():
        assert_array_equal(numbers(_arrays.as_array(torch.ones(2))), [1, 1])


def test_the_bits_keep_their_storage_alive(native_core):
    array = _arrays.as_array(torch.full((100_000,), 3.0))
    gc.collect()
    torch.zeros(100_000)
    assert (array.values() == 3).all()


def test_subnormals_survive_a_host_that_flushes_them(native_core):
    sources = [
        np.array([1], f"u{size}").view(dtype) for size, dtype in ((4, np.float32), (2, ml_dtypes.bfloat16))
    ]
    torch.set_flush_denormal(True)
    try:
        found = [_arrays.as_array(source).values()[0] for source in sources]
    finally:
        torch.set_flush_denormal(False)
    assert found == [2.0**-149, 2.0**-133]


def freed():
    tensor = torch.ones(8)
    tensor.untyped_storage().resize_(4)
    return tensor


def fake():
    with FakeTensorMode():
        return torch.ones(3)


def deleted():
    array = jnp.ones(3)
    array.delete()
    return array


@pytest.mark.filterwarnings("ignore:.*FakeTensor")
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(3, device="meta"), "meta tensor"),
        (freed, "holds no memory"),
        (fake, "holds no memory"),
        (deleted, "deleted"),
        (lambda: torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged), "unbind"),
        (lambda: torch.empty(2, dtype=torch.bits8), "not supported"),
        (lambda: np.ma.masked_array([1.0, 2.0], [True, False]), "masked"),
        (lambda: np.array(["a"]), "not supported"),
        (lambda: np.array([None]), "not supported"),
        (lambda: np.array([1], "datetime64[s]"), "not supported"),
        (lambda: jax.random.key(0), "not supported"),
        (lambda: 2**64, "not supported"),
        (lambda: [1.0], "but got list"),
    ],
)
def test_what_has_no_readable_values_is_refused(make, words):
    with pytest.raises(UsageError, match=words):
        _arrays.as_array(make())


def test_arrays_inside_a_transformation_are_refused():
    with pytest.raises(UsageError, match="traced"):
        jax.jit(_arrays.as_array)(jnp.ones(2))
    with pytest.raises(UsageError, match="holds no memory"):
        torch.vmap(_arrays.as_array)(torch.ones(2, 2))


def test_pytorch_lacks_some_formats():
    for name in ("int4", "float6_e2m3fn", "tf32"):
        with pytest.raises(UsageError, match="PyTorch has no"):
            _arrays.torch_dtype(name)
