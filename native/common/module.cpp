// The module itself, and the functions that belong to no one loop.
#include "common/binding.hpp"
#include "common/decode.hpp"
#include "common/parallel.hpp"

using namespace ulprit;

ULPRIT_FUNCTION(cpu_has_avx2) {
#if defined(__x86_64__)
    // Every CPU with AVX2 has F16C, which older compilers cannot ask for by name.
    return PyBool_FromLong(__builtin_cpu_supports("avx2"));
#else
    Py_RETURN_FALSE;
#endif
}

// set_threads(count) -> the previous count
ULPRIT_FUNCTION(set_threads) {
    int count;
    parse(args, "i", &count);
    require(count >= 1, "the thread count must be at least 1");
    return PyLong_FromLong(thread_limit.exchange(count));
}

// decode(bits, codec, out): contiguous bits to float64
ULPRIT_FUNCTION(decode) {
    PyObject *bits_object, *description, *out_object;
    parse(args, "OOO", &bits_object, &description, &out_object);
    const Buffer bits(bits_object), out(out_object, true);
    const Codec codec(description, bits);
    require(bits.contiguous(), "an array is not contiguous");
    const Index size = bits.size(), chunk = 1 << 15;
    double* values = out.dense<double>(size);
    {
        WithoutGil released;
        parallel_for(ceil_div(size, chunk), 4, [&](Index c) {
            const Index start = c * chunk;
            codec.decode(bits.data() + start * codec.width, codec.width, std::min(chunk, size - start), values + start);
        });
    }
    Py_RETURN_NONE;
}

#define JOIN(a, b) a##b
#define INIT(name) JOIN(PyInit_, name)
#define QUOTE(name) #name
#define NAME(name) QUOTE(name)

PyMODINIT_FUNC INIT(ULPRIT_MODULE)() {
    static std::vector<PyMethodDef> table = [] {
        auto all = methods();
        all.push_back({nullptr, nullptr, 0, nullptr});
        return all;
    }();
    static PyModuleDef definition = {
        PyModuleDef_HEAD_INIT, NAME(ULPRIT_MODULE), nullptr, 0, table.data(), nullptr, nullptr, nullptr, nullptr};
    return PyModuleDef_Init(&definition);
}
