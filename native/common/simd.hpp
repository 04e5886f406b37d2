// Vectors of 32 bytes on every target, so that each instruction set gives the same bits.
#pragma once
#include <cstdint>
#include <cstring>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#define ULPRIT_INLINE inline __attribute__((always_inline))

namespace ulprit {

using F32x8 = float __attribute__((vector_size(32)));
using I32x8 = std::int32_t __attribute__((vector_size(32)));
using U32x8 = std::uint32_t __attribute__((vector_size(32)));
using F64x4 = double __attribute__((vector_size(32)));
using I64x4 = std::int64_t __attribute__((vector_size(32)));
using U64x4 = std::uint64_t __attribute__((vector_size(32)));
using F32x4 = float __attribute__((vector_size(16)));
using U16x8 = std::uint16_t __attribute__((vector_size(16)));

// Neither needs alignment.
template <class T>
ULPRIT_INLINE T load(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}
template <class T>
ULPRIT_INLINE void store(void* to, T value) {
    std::memcpy(to, &value, sizeof value);
}

// The place may lie outside the array.
ULPRIT_INLINE void prefetch(const void* from, std::uintptr_t ahead) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<std::uintptr_t>(from) + ahead));
}

template <class To, class From>
ULPRIT_INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(&from);
}

ULPRIT_INLINE F32x8 splat(float x) { return F32x8{x, x, x, x, x, x, x, x}; }
ULPRIT_INLINE F64x4 splat(double x) { return F64x4{x, x, x, x}; }
ULPRIT_INLINE F32x8 abs(F32x8 x) { return bit_cast<F32x8>(bit_cast<I32x8>(x) & INT32_MAX); }
ULPRIT_INLINE F64x4 abs(F64x4 x) { return bit_cast<F64x4>(bit_cast<I64x4>(x) & INT64_MAX); }

// Both give `b` where either is NaN.
template <class V>
ULPRIT_INLINE V vmax(V a, V b) {
    return a > b ? a : b;
}
template <class V>
ULPRIT_INLINE V vmin(V a, V b) {
    return a < b ? a : b;
}

// Whether any bit of a 32-byte vector, such as a comparison's mask, is set.
template <class V>
ULPRIT_INLINE bool any(V mask) {
#if defined(__AVX2__)
    return !_mm256_testz_si256(bit_cast<__m256i>(mask), bit_cast<__m256i>(mask));
#else
    const auto words = bit_cast<U64x4>(mask);
    return (words[0] | words[1] | words[2] | words[3]) != 0;
#endif
}

ULPRIT_INLINE F64x4 widen(F32x4 x) {
#if defined(__AVX2__)
    return _mm256_cvtps_pd(x);
#else
    return __builtin_convertvector(x, F64x4);
#endif
}

ULPRIT_INLINE F32x8 narrow(const double* from) {
    const F32x4 a = __builtin_convertvector(load<F64x4>(from), F32x4);
    const F32x4 b = __builtin_convertvector(load<F64x4>(from + 4), F32x4);
#if defined(__AVX2__)
    return _mm256_set_m128(b, a);
#else
    return F32x8{a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]};
#endif
}

}  // namespace ulprit
