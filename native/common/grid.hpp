// A format's values, seen from float64.
#pragma once
#include <cmath>
#include <limits>

#include "common/parallel.hpp"
#include "common/simd.hpp"

namespace ulprit {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Ties go to even. Holds for |x| < 2^51, and needs no SSE4.
ULPRIT_INLINE F64x4 nearest_whole(F64x4 x) { return (x + 0x1.8p52) - 0x1.8p52; }
ULPRIT_INLINE F64x4 sawtooth(F64x4 x) { return nearest_whole(x) - x; }
ULPRIT_INLINE F64x4 sign_bits(F64x4 x) { return bit_cast<F64x4>(bit_cast<I64x4>(x) & INT64_MIN); }
// x, negated where `sign` is negative.
ULPRIT_INLINE F64x4 flip(F64x4 x, F64x4 sign) {
    return bit_cast<F64x4>(bit_cast<I64x4>(x) ^ bit_cast<I64x4>(sign_bits(sign)));
}
ULPRIT_INLINE F64x4 keep(I64x4 mask, F64x4 x) { return bit_cast<F64x4>(mask & bit_cast<I64x4>(x)); }
ULPRIT_INLINE double total(F64x4 x) { return (x[0] + x[1]) + (x[2] + x[3]); }
ULPRIT_INLINE Index total(I64x4 x) { return x[0] + x[1] + x[2] + x[3]; }
ULPRIT_INLINE double largest(F64x4 x) { return vmax(vmax(x[0], x[1]), vmax(x[2], x[3])); }

ULPRIT_INLINE F64x4 root(F64x4 x) {
#if defined(__AVX2__)
    return _mm256_sqrt_pd(x);
#else
    return F64x4{std::sqrt(x[0]), std::sqrt(x[1]), std::sqrt(x[2]), std::sqrt(x[3])};
#endif
}

struct Grid {
    double eps;  // 0 for integers
    double gap;  // the smallest positive value

    // The power of two at or below |x|.
    static ULPRIT_INLINE F64x4 binade(F64x4 x) { return bit_cast<F64x4>(bit_cast<I64x4>(x) & 0x7ff0000000000000); }
    ULPRIT_INLINE F64x4 ulp(F64x4 x) const { return vmax(binade(x) * eps, splat(gap)); }
};

// Up to four values; the lanes past `count` are zero.
ULPRIT_INLINE F64x4 load_some(const double* from, Index count) {
    if (count >= 4) return load<F64x4>(from);
    F64x4 values{};
    for (Index lane = 0; lane < count; ++lane) values[lane] = from[lane];
    return values;
}

ULPRIT_INLINE void store_some(double* to, Index count, F64x4 values) {
    if (count >= 4) return store(to, values);
    for (Index lane = 0; lane < count; ++lane) to[lane] = values[lane];
}

constexpr Index kChunk = 1 << 14;
constexpr Index kChunksPerThread = 8;

// Calls body(index, count) for each run of four elements, without the GIL; count is 4 except at the end.
template <class Body>
void for_each_vector(Index size, const Body& body) {
    WithoutGil released;
    parallel_for(ceil_div(size, kChunk), kChunksPerThread, [&](Index chunk) {
        const Body local = body;  // a copy on the stack cannot alias the arrays
        const Index end = std::min(size, (chunk + 1) * kChunk);
        Index i = chunk * kChunk;
        for (; i + 4 <= end; i += 4) local(i, Index{4});
        if (i < end) local(i, end - i);
    });
}

}  // namespace ulprit
