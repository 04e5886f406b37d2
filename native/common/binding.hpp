// The boundary with Python: registering functions, borrowing buffers, and turning errors around.
#pragma once
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <vector>

namespace ulprit {

using Index = Py_ssize_t;

// Thrown where Python's own error is already set.
struct PythonError {};

inline void require(bool holds, const char* message) {
    if (!holds) throw std::invalid_argument(message);
}

template <class... Out>
void parse(PyObject* args, const char* format, Out*... out) {
    if (!PyArg_ParseTuple(args, format, out...)) throw PythonError{};
}

// Memory borrowed through the buffer protocol, so sizes and strides are the exporter's own.
class Buffer {
   public:
    explicit Buffer(PyObject* object, bool writable = false) {
        if (PyObject_GetBuffer(object, &view_, writable ? PyBUF_RECORDS : PyBUF_RECORDS_RO)) throw PythonError{};
    }
    Buffer(const Buffer&) = delete;
    Buffer& operator=(const Buffer&) = delete;
    ~Buffer() { PyBuffer_Release(&view_); }

    char* data() const { return static_cast<char*>(view_.buf); }
    int ndim() const { return view_.ndim; }
    Index shape(int axis) const { return view_.shape[axis]; }
    Index stride(int axis) const { return view_.strides[axis]; }  // in bytes
    Index itemsize() const { return view_.itemsize; }
    Index size() const { return view_.itemsize ? view_.len / view_.itemsize : 0; }
    bool contiguous() const { return PyBuffer_IsContiguous(&view_, 'C'); }
    bool swapped() const { return view_.format && view_.format[0] == (PY_LITTLE_ENDIAN ? '>' : '<'); }

    // The memory as `count` aligned, contiguous values of T.
    template <class T>
    T* dense(Index count) const {
        require(itemsize() == Index(sizeof(T)) && !swapped(), "an array has the wrong element type");
        require(size() == count, "an array has the wrong size");
        require(contiguous(), "an array is not contiguous");
        require(!count || reinterpret_cast<std::uintptr_t>(data()) % alignof(T) == 0, "an array is not aligned");
        return reinterpret_cast<T*>(data());
    }

   private:
    Py_buffer view_;
};

// Releases the GIL for a scope. Declare it after every Buffer, which needs the GIL to end.
class WithoutGil {
   public:
    WithoutGil() : state_(PyEval_SaveThread()) {}
    WithoutGil(const WithoutGil&) = delete;
    ~WithoutGil() { PyEval_RestoreThread(state_); }

   private:
    PyThreadState* state_;
};

inline std::vector<PyMethodDef>& methods() {
    static std::vector<PyMethodDef> all;
    return all;
}

template <PyObject* (*function)(PyObject*)>
PyObject* guarded(PyObject*, PyObject* args) {
    try {
        return function(args);
    } catch (const PythonError&) {
    } catch (const std::bad_alloc&) {
        PyErr_NoMemory();
    } catch (const std::exception& error) {
        PyErr_SetString(PyExc_ValueError, error.what());
    }
    return nullptr;
}

}  // namespace ulprit

// Defines a module function of positional arguments: ULPRIT_FUNCTION(name) { parse(args, ...); ... }
#define ULPRIT_FUNCTION(name)                                                                      \
    static PyObject* py_##name(PyObject* args);                                                    \
    [[maybe_unused]] static const bool registered_##name =                                         \
        (::ulprit::methods().push_back({#name, ::ulprit::guarded<py_##name>, METH_VARARGS, ""}), true); \
    static PyObject* py_##name([[maybe_unused]] PyObject* args)
