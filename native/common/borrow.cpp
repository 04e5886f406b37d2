// Lends a tensor's storage through the buffer protocol, after checking that every element lies inside it.
#include <algorithm>

#include "common/binding.hpp"

using namespace ulprit;

namespace {

constexpr int kMostAxes = 64;  // PyBUF_MAX_NDIM

struct Loan {
    PyObject_VAR_HEAD
    PyObject* owner;
    char* data;
    Index bytes, itemsize;
    Index sizes[1];  // the shape, then the strides in bytes
};

int get_buffer(PyObject* self, Py_buffer* view, int flags) {
    Loan* loan = reinterpret_cast<Loan*>(self);
    const int ndim = int(Py_SIZE(self) / 2);
    const char* code = loan->itemsize == 1   ? "B"
                       : loan->itemsize == 2 ? "H"
                       : loan->itemsize == 4 ? "I"
                       : sizeof(long) == 8   ? "L"
                                             : "Q";
    Index* sizes = loan->sizes;
    *view = {loan->data, nullptr,      loan->bytes, loan->itemsize, 0, ndim, const_cast<char*>(code),
             sizes,      sizes + ndim, nullptr,     nullptr};
    if ((flags & PyBUF_STRIDES) != PyBUF_STRIDES || (flags & ~PyBUF_FULL)) {
        PyErr_SetString(PyExc_BufferError, "a tensor's memory is lent only with its strides");
        return -1;
    }
    view->obj = Py_NewRef(self);
    return 0;
}

void end(PyObject* self) {
    PyTypeObject* type = Py_TYPE(self);
    Py_DecRef(reinterpret_cast<Loan*>(self)->owner);
    PyObject_Free(self);
    Py_DecRef(reinterpret_cast<PyObject*>(type));
}

PyTypeObject* loan_type() {
    static PyType_Slot slots[] = {{Py_bf_getbuffer, reinterpret_cast<void*>(get_buffer)},
                                  {Py_tp_dealloc, reinterpret_cast<void*>(end)},
                                  {0, nullptr}};
    static PyType_Spec spec = {"ulprit._native.Loan", sizeof(Loan), sizeof(Index), Py_TPFLAGS_DISALLOW_INSTANTIATION,
                               slots};
    static PyObject* type = nullptr;
    if (!type && !(type = PyType_FromSpec(&spec))) throw PythonError{};
    return reinterpret_cast<PyTypeObject*>(type);
}

Index item(PyObject* tuple, Index i) {
    const Index value = PyLong_AsSsize_t(PyTuple_GetItem(tuple, i));
    if (value == -1 && PyErr_Occurred()) throw PythonError{};
    require(value >= 0, "a size or stride is negative");
    return value;
}

Index times(Index a, Index b) {
    require(!__builtin_mul_overflow(a, b, &a), "a size or stride is too large");
    return a;
}

}  // namespace

// borrow(owner, address, capacity, offset, shape, strides, itemsize, complex) -> a buffer of unsigned integers
// `owner` keeps `capacity` bytes at `address` alive. The offset and strides count elements, as in PyTorch.
// A complex element is two items, on one more axis.
ULPRIT_FUNCTION(borrow) {
    PyObject *owner, *shape, *strides;
    unsigned long long address;
    Index capacity, offset, itemsize;
    int complex;
    parse(args, "OKnnO!O!np", &owner, &address, &capacity, &offset, &PyTuple_Type, &shape, &PyTuple_Type, &strides,
          &itemsize, &complex);
    require(itemsize == 1 || itemsize == 2 || itemsize == 4 || itemsize == 8, "an item has 1, 2, 4 or 8 bytes");
    const Index axes = PyTuple_Size(shape), ndim = axes + complex, step = itemsize << complex;
    require(axes == PyTuple_Size(strides), "there must be one stride for each axis");
    require(ndim <= kMostAxes, "there are too many axes");
    require(offset >= 0 && capacity >= 0, "an offset or capacity is negative");
    Index sizes[2 * kMostAxes], bytes = step, last = times(offset, step);
    for (Index i = 0; i < axes; ++i) {
        const Index length = sizes[i] = item(shape, i), stride = sizes[ndim + i] = times(item(strides, i), step);
        bytes = times(bytes, length);
        require(!length || !__builtin_add_overflow(last, times(length - 1, stride), &last),
                "a size or stride is too large");
    }
    if (complex) sizes[axes] = 2, sizes[ndim + axes] = itemsize;
    require(!bytes || (address && last <= capacity - step), "the elements lie outside the storage");

    Loan* loan = reinterpret_cast<Loan*>(PyType_GenericAlloc(loan_type(), 2 * ndim));
    if (!loan) throw PythonError{};
    loan->owner = Py_NewRef(owner);
    // An empty tensor may have no address at all.
    loan->data = bytes ? reinterpret_cast<char*>(address) + offset * step : reinterpret_cast<char*>(loan);
    loan->bytes = bytes;
    loan->itemsize = itemsize;
    std::copy_n(sizes, 2 * ndim, +loan->sizes);
    return reinterpret_cast<PyObject*>(loan);
}
