// The module itself, and the functions that belong to no one loop.
#include "common/binding.hpp"
#include "common/decode.hpp"
#include "common/parallel.hpp"
#include "common/streams.hpp"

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

// join_host_threads() -> whether the loops now run in the host program's OpenMP threads
ULPRIT_FUNCTION(join_host_threads) { return PyBool_FromLong(HostTeam::join()); }

// same_bytes(a, b): both are contiguous
ULPRIT_FUNCTION(same_bytes) {
    PyObject *a_object, *b_object;
    parse(args, "OO", &a_object, &b_object);
    const Buffer a(a_object), b(b_object);
    require(a.contiguous() && b.contiguous(), "an array is not contiguous");
    const Index size = a.size() * a.itemsize(), chunk = 1 << 18;
    std::atomic<bool> same{size == b.size() * b.itemsize()};
    {
        WithoutGil released;
        parallel_for(ceil_div(size, chunk), 4, [&](Index c) {
            const Index at = c * chunk;
            if (same && std::memcmp(a.data() + at, b.data() + at, std::min(chunk, size - at))) same = false;
        });
    }
    return PyBool_FromLong(same);
}

// copy_bytes(from, to): both are contiguous, and apart. A large copy goes past the cache.
ULPRIT_FUNCTION(copy_bytes) {
    PyObject *from_object, *to_object;
    parse(args, "OO", &from_object, &to_object);
    const Buffer from(from_object), to(to_object, true);
    const Index size = from.size(), chunk = 1 << 18;
    const char* source = from.dense<char>(size);
    char* target = to.dense<char>(size);
    {
        WithoutGil released;
        parallel_for(ceil_div(size, chunk), 4, [&](Index c) {
            copy(source + c * chunk, target + c * chunk, std::min(chunk, size - c * chunk), size >= kStreamsFrom);
            finish_streams();
        });
    }
    Py_RETURN_NONE;
}

// fill_words(to, word): repeats the eight bytes of `word` over a contiguous array of whole words
ULPRIT_FUNCTION(fill_words) {
    PyObject* to_object;
    unsigned long long word;
    parse(args, "OK", &to_object, &word);
    const Buffer to(to_object, true);
    constexpr Index kPage = 512, kPages = 64;
    const Index size = to.size();
    std::uint64_t* target = to.dense<std::uint64_t>(size);
    const std::vector<std::uint64_t> page(kPage, word);
    {
        WithoutGil released;
        parallel_for(ceil_div(size, kPage * kPages), 4, [&](Index c) {
            for (Index at = c * kPage * kPages; at < std::min(size, (c + 1) * kPage * kPages); at += kPage)
                copy(page.data(), target + at, 8 * std::min(kPage, size - at), 8 * size >= kStreamsFrom);
            finish_streams();
        });
    }
    Py_RETURN_NONE;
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
