// Registers of T = float or double, and ways to fill them from memory.
#pragma once
#include <array>
#include <cmath>
#include <limits>

#include "common/decode.hpp"

// A loop is a function of its own, so that it has all the registers; its step is not.
#define ULPRIT_LOOP __attribute__((noinline))
#define ULPRIT_STEP __attribute__((always_inline))

namespace ulprit::comparison {

// The width of a register: GCC compares a wider vector lane by lane.
#if defined(__AVX2__)
constexpr Index kVectorBytes = 32;
#else
constexpr Index kVectorBytes = 16;
#endif

template <class T, Index kBytes>
struct Register {
    typedef T Type __attribute__((vector_size(kBytes)));
};
template <class T, Index kBytes = kVectorBytes>
using Vector = typename Register<T, kBytes>::Type;

// Whether any bit is set.
template <class Mask>
ULPRIT_INLINE bool some(Mask mask) {
    if constexpr (sizeof mask == 32) {
        return any(mask);
    } else {
        const auto words = bit_cast<Vector<std::uint64_t, 16>>(mask);
        return words[0] | words[1];
    }
}

// The two sides of a tile, each dense in memory.
struct Run {
    const char *actual, *expected;
    Index count;
};

template <class T>
struct Lanes {
    using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    using V = Vector<T>;
    using M = Vector<Integer>;
    using Two = std::array<V, 2>;
    static constexpr Index kLanes = kVectorBytes / sizeof(T);
    static constexpr int kFraction = std::numeric_limits<T>::digits - 1;
    static constexpr Integer kMagnitude = std::numeric_limits<Integer>::max();
    static constexpr Integer kExponent = kMagnitude >> kFraction << kFraction;
    static constexpr bool kAvx2Floats = sizeof(T) == 4 && kVectorBytes == 32;

    static ULPRIT_INLINE V all(T x) { return x - V{}; }
    static ULPRIT_INLINE M bits(V x) { return bit_cast<M>(x); }
    static ULPRIT_INLINE V size(V x) { return bit_cast<V>(bits(x) & kMagnitude); }
    static ULPRIT_INLINE V keep(M mask, V x) { return bit_cast<V>(bits(x) & mask); }
    // 2 / 2^floor(log2 |x|), by turning the exponent's bits over; infinite for zero and subnormals.
    static ULPRIT_INLINE V inverse_binade(V x) { return bit_cast<V>(~bits(x) & kExponent); }

    // Hides that a mask came from a comparison. GCC would turn each use into a blend, which costs double.
    static ULPRIT_INLINE M opaque(M mask) {
#if defined(__x86_64__)
        asm("" : "+x"(mask));
#endif
        return mask;
    }

    // The mask where `x`, which has no sign, is not zero.
    static ULPRIT_INLINE M unless_zero(M mask, V x) {
#if defined(__AVX2__)
        if constexpr (kAvx2Floats) return bit_cast<M>(_mm256_sign_epi32(bit_cast<__m256i>(mask), bit_cast<__m256i>(x)));
#endif
        return opaque(mask) & opaque(x != 0);
    }

    // Where `y` has no sign, bits are in the order of values, NaN last. Integer maxima are the quicker
    // kind, where the instruction set has them; the other kind drops NaN.
    static ULPRIT_INLINE V larger(V x, V y) {
        if constexpr (kAvx2Floats) return bit_cast<V>(vmax(bits(x), bits(y)));
        return vmax(x, y);
    }

    static ULPRIT_INLINE V root(V x) {
        for (Index lane = 0; lane < kLanes; ++lane) x[lane] = std::sqrt(x[lane]);
        return x;
    }

    static ULPRIT_INLINE T greatest(V x) {
        if constexpr (kLanes == 8) {
            const F32x4 four = vmax(F32x4{x[0], x[1], x[2], x[3]}, F32x4{x[4], x[5], x[6], x[7]});
            const F32x4 two = vmax(four, F32x4{four[2], four[3], four[2], four[3]});
            return vmax(two[0], two[1]);
        }
        T top = x[0];
        for (Index lane = 1; lane < kLanes; ++lane) top = vmax(x[lane], top);
        return top;
    }

    static ULPRIT_INLINE Index total(M x) {
        Integer sum = 0;
        for (Index lane = 0; lane < kLanes; ++lane) sum += x[lane];
        return sum;
    }

    // Readers give two vectors: `read` in the order of the elements, and `read_mixed` in any.
    struct Plain {
        static constexpr Index kWidth = sizeof(T);
        static ULPRIT_INLINE Two read(const char* from) { return {load<V>(from), load<V>(from + kVectorBytes)}; }
        static ULPRIT_INLINE Two read_mixed(const char* from) { return read(from); }
    };
    struct BFloat16 {
        static constexpr Index kWidth = 2;
        using Words = Vector<std::uint32_t>;
        static ULPRIT_INLINE V widen(const char* from) {
#if defined(__AVX2__)
            // Loading into both halves is free, and leaves one shuffle to do.
            const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(from));
            const U32x8 order = {0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                 0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080};
            return bit_cast<V>(_mm256_shuffle_epi8(twice, bit_cast<__m256i>(order)));
#else
            return bit_cast<V>(__builtin_convertvector(load<Vector<std::uint16_t, 8>>(from), Words) << 16);
#endif
        }
        static ULPRIT_INLINE Two read(const char* from) { return {widen(from), widen(from + kVectorBytes / 2)}; }
        static ULPRIT_INLINE Two read_mixed(const char* from) {
            const Words pairs = load<Words>(from);
            return {bit_cast<V>(pairs << 16), bit_cast<V>(pairs & 0xffff0000u)};
        }
    };
    struct Float16 {
        static constexpr Index kWidth = 2;
        static ULPRIT_INLINE V widen(const char* from) {
#if defined(__F16C__)
            return load_float16(from);
#else
            // Moved into a float's fields, a value is 2^112 times too small, subnormal or not.
            const M top = bits(BFloat16::widen(from)), moved = (top & kMagnitude) >> 3;
            const M special = opaque(moved >= 0x7c00 << 13) & kExponent;
            return bit_cast<V>(bits(bit_cast<V>(moved) * 0x1p112f) | special | (top & ~kMagnitude));
#endif
        }
        static ULPRIT_INLINE Two read(const char* from) { return {widen(from), widen(from + kVectorBytes / 2)}; }
        static ULPRIT_INLINE Two read_mixed(const char* from) { return read(from); }
    };

    // Calls step(actual, expected, index) for every two vectors, the last filled up with zeros.
    template <class Reader, class Step>
    static ULPRIT_INLINE void each_step(const Run& run, const Step& step) {
        constexpr Index kCount = 2 * kLanes, kBytes = kCount * Reader::kWidth;
        // The hardware's own guess of what comes next does not reach past a page.
        constexpr Index kAhead = 1024;
        const char *actual = run.actual, *expected = run.expected;
        const Index count = run.count;
        Index i = 0;
        for (; i + kCount <= count; i += kCount) {
            const Index offset = i * Reader::kWidth;
            __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(actual) + offset + kAhead));
            __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(expected) + offset + kAhead));
            step(actual + offset, expected + offset, i);
        }
        if (i == count) return;
        char tails[2][kBytes] = {};
        std::memcpy(tails[0], actual + i * Reader::kWidth, (count - i) * Reader::kWidth);
        std::memcpy(tails[1], expected + i * Reader::kWidth, (count - i) * Reader::kWidth);
        step(tails[0], tails[1], i);
    }

    // Narrows to bytes, saturating at 127. `count` is a multiple of 32, and no value is below -128.
    ULPRIT_LOOP static void narrow(const Integer* __restrict from, Index count, std::int8_t* __restrict to) {
#if defined(__AVX2__)
        if constexpr (kAvx2Floats) {
            const auto pack = [&](Index i) {
                return _mm256_packs_epi32(load<__m256i>(from + i), load<__m256i>(from + i + 8));
            };
            const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
            for (Index i = 0; i < count; i += 32)
                store(to + i, _mm256_permutevar8x32_epi32(_mm256_packs_epi16(pack(i), pack(i + 16)), order));
            return;
        }
#endif
        for (Index i = 0; i < count; ++i) to[i] = std::int8_t(std::min<std::int16_t>(std::int16_t(from[i]), 127));
    }
};

}  // namespace ulprit::comparison
