// Narrowing: once from float64, and without underflow to zero.
#include "common/decode.hpp"
#include "common/parallel.hpp"
#include "safe/axes.hpp"
#include "safe/encode.hpp"

using namespace ulprit;
using namespace ulprit::safe;

namespace {

constexpr Index kChunk = 1 << 16, kChunksPerThread = 4;  // about 100 us of work, twice the cost of a thread
constexpr Index kBlock = 1 << 10;                        // decoded at a time, to stay in the first-level cache
constexpr Index kBeyondCache = 1 << 24;                  // an output of so many codes will not be read from the cache

template <class Body>
void in_chunks(Index size, const Body& body) {
    WithoutGil released;
    parallel_for(ceil_div(size, kChunk), kChunksPerThread,
                 [&](Index chunk) { body(chunk * kChunk, std::min(size, (chunk + 1) * kChunk)); });
}

// Calls body(codes), with the memory of `out` as the unsigned integers that hold the format.
template <class Body>
void with_codes(const Buffer& out, const Encoding& format, Index size, const Body& body) {
    if (format.width() == 1) return body(out.dense<std::uint8_t>(size));
    if (format.width() == 2) return body(out.dense<std::uint16_t>(size));
    body(out.dense<std::uint32_t>(size));
}

// Returns the largest magnitude met, as its bits, which puts NaN above infinity.
template <class T>
std::int32_t encode_run(const Encoding& format, const char* floats, Index count, T* to, [[maybe_unused]] bool streams) {
    const NonzeroEncoder encode(format);
    I32x8 largest{};
    Index i = 0;
#if defined(__AVX2__)
    // Storing past the cache spares reading each line of the output before it is written.
    if (sizeof(T) == 2 && streams && reinterpret_cast<std::uintptr_t>(to) % 32 == 0) {
        for (; i + 16 <= count; i += 16) {
            const F32x8 x = load<F32x8>(floats + 4 * i), y = load<F32x8>(floats + 4 * i + 32);
            largest = vmax(largest, vmax(bit_cast<I32x8>(abs(x)), bit_cast<I32x8>(abs(y))));
            const __m256i codes = _mm256_packus_epi32(bit_cast<__m256i>(encode(x)), bit_cast<__m256i>(encode(y)));
            _mm256_stream_si256(reinterpret_cast<__m256i*>(to + i), _mm256_permute4x64_epi64(codes, 0xd8));
        }
        _mm_sfence();
    }
#endif
    for (; i + 8 <= count; i += 8) {
        const F32x8 x = load<F32x8>(floats + 4 * i);
        largest = vmax(largest, bit_cast<I32x8>(abs(x)));
        store_codes(to + i, encode(x));
    }
    if (i < count) {
        F32x8 x{};
        std::memcpy(&x, floats + 4 * i, 4 * (count - i));
        largest = vmax(largest, bit_cast<I32x8>(abs(x)));
        const I32x8 codes = encode(x);
        for (int lane = 0; i + lane < count; ++lane) to[i + lane] = T(codes[lane]);
    }
    std::int32_t result = 0;
    for (int lane = 0; lane < 8; ++lane) result = std::max<std::int32_t>(result, largest[lane]);
    return result;
}

// Casts values that float32 holds exactly, in one pass, and returns whether `out` is complete.
// It gives up at NaN, and at overflow in a format without infinity, where frameworks differ.
PyObject* cast(const Buffer& bits, const Axes& axes, const Codec& codec, const Encoding& format, const Buffer& out) {
    require(format.bits <= 16, "the target is wider than 16 bits");
    const bool direct = codec.kind == Kind::Float32 && !codec.swapped && axes.stride == 4;
    const auto limit = bit_cast<std::int32_t>(format.has_infinity ? INFINITY : float(format.max));
    std::atomic<bool> complete{true};
    with_codes(out, format, axes.size, [&](auto* codes) {
        in_chunks(axes.size, [&](Index start, Index stop) {
            if (!complete.load(std::memory_order_relaxed)) return;
            float buffer[kBlock];
            axes.runs(start, stop, direct ? kChunk : kBlock, [&](Index offset, Index index, Index count) {
                const char* from = bits.data() + offset;
                if (!direct) codec.decode(from, axes.stride, count, buffer);
                const char* floats = direct ? from : reinterpret_cast<const char*>(buffer);
                if (encode_run(format, floats, count, codes + index, direct && axes.size >= kBeyondCache) > limit) complete = false;
            });
        });
    });
    return PyBool_FromLong(complete);
}

// Where `out` is zero and `bits` is not, writes the smallest subnormal.
PyObject* repair(const Buffer& bits, const Axes& axes, const Codec& codec, const Encoding& format, const Buffer& out) {
    with_codes(out, format, axes.size, [&](auto* codes) {
        using T = std::remove_pointer_t<decltype(codes)>;
        in_chunks(axes.size, [&](Index start, Index stop) {
            const T sign = T(1u << (format.bits - 1)), magnitude = T(sign - 1);
            // In a format without -0, that code is NaN.
            const T tested = format.has_negative_zero ? magnitude : T(sign | magnitude);
            double values[kBlock];
            axes.runs(start, stop, kBlock, [&](Index offset, Index index, Index count) {
                T* const run = codes + index;
                T smallest = tested;
                for (Index i = 0; i < count; ++i) smallest = std::min<T>(smallest, run[i] & tested);
                if (smallest) return;
                codec.decode(bits.data() + offset, axes.stride, count, values);
                for (Index i = 0; i < count; ++i) {
                    // False for NaN, which some casts turn into zero.
                    const bool lost = !(run[i] & tested) & (std::fabs(values[i]) > 0);
                    run[i] = lost ? T(values[i] < 0 ? sign | 1 : 1) : run[i];
                }
            });
        });
    });
    Py_RETURN_NONE;
}

PyObject* on_operands(PyObject* args, decltype(cast) function) {
    PyObject *bits_object, *source, *target, *out_object;
    parse(args, "OOOO", &bits_object, &source, &target, &out_object);
    const Buffer bits(bits_object), out(out_object, true);
    return function(bits, Axes(bits, 0, bits.ndim()), Codec(source, bits), Encoding(target), out);
}

}  // namespace

// safe_narrow(values, encoding, out): contiguous float64 to codes, rounding once
ULPRIT_FUNCTION(safe_narrow) {
    PyObject *values_object, *description, *out_object;
    parse(args, "OOO", &values_object, &description, &out_object);
    const Buffer values(values_object), out(out_object, true);
    const Encoding format(description);
    const double* from = values.dense<double>(values.size());
    with_codes(out, format, values.size(), [&](auto* codes) {
        in_chunks(values.size(), [&](Index start, Index stop) {
            const Encoding local = format;  // which the stores cannot alias
            for (Index i = start; i < stop; ++i) codes[i] = local.encode(from[i]);
        });
    });
    Py_RETURN_NONE;
}

// Both take (bits, codec, encoding, out), with `out` contiguous.
ULPRIT_FUNCTION(safe_cast) { return on_operands(args, cast); }
ULPRIT_FUNCTION(safe_repair) { return on_operands(args, repair); }
