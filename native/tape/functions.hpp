// Functions of float64 values, to a few ULPs and with the same bits on every target.
#pragma once
#include "common/grid.hpp"

namespace ulprit {

constexpr Index kVectors = 64;  // the most in one call

// Both give NaN where either side is NaN.
ULPRIT_INLINE F64x4 maximum(F64x4 a, F64x4 b) { return a != a ? a : vmax(a, b); }
ULPRIT_INLINE F64x4 minimum(F64x4 a, F64x4 b) { return a != a ? a : vmin(a, b); }

// For whole k from -1022 up. For 1024 it is infinite.
ULPRIT_INLINE F64x4 power_of_two(F64x4 k) { return bit_cast<F64x4>(bit_cast<U64x4>(k + (0x1.8p52 + 1023)) << 52); }

// NaN stays.
ULPRIT_INLINE F64x4 within(F64x4 x, double low, double high) { return vmin(splat(high), vmax(splat(low), x)); }

// e^argument(x) is 2^k * (even + odd) / (even - odd), by Pade's approximant of degree 5. In one loop, the steps
// would wait for each other.
template <class Argument, class Result>
ULPRIT_INLINE void by_exponential(const F64x4* from, F64x4* to, Index count, Argument argument, Result result) {
    F64x4 k[kVectors], even[kVectors], odd[kVectors];
    for (Index i = 0; i < count; ++i) {
        const F64x4 x = argument(from[i]);
        k[i] = nearest_whole(x * 0x1.71547652b82fep0);
        // The first part of ln 2 has so few bits that its product is exact.
        odd[i] = (x - k[i] * 0x1.62e42fp-1) - k[i] * 0x1.df473de6af279p-26;
    }
    for (Index i = 0; i < count; ++i) {
        const F64x4 square = odd[i] * odd[i];
        even[i] = 1 + square * (1. / 9 + square * (1. / 1008));
        odd[i] *= 1. / 2 + square * (1. / 72 + square * (1. / 30240));
    }
    for (Index i = 0; i < count; ++i) to[i] = result(from[i], k[i], even[i], odd[i]);
}

inline void exp(const F64x4* from, F64x4* to, Index count) {
    const auto result = [](F64x4, F64x4 k, F64x4 even, F64x4 odd) {
        // In two steps, so that it overflows and underflows as it should.
        const F64x4 half = nearest_whole(0.5 * k);
        // A product that underflows is slow, and masks give many.
        const F64x4 scale = keep(k > -1076, power_of_two(k - half));
        return (1 + (odd + odd) / (even - odd)) * power_of_two(half) * scale;
    };
    by_exponential(from, to, count, [](F64x4 x) { return within(x, -746, 710); }, result);
}

inline void sigmoid(const F64x4* from, F64x4* to, Index count) {
    const auto result = [](F64x4, F64x4 k, F64x4 even, F64x4 odd) {
        return (even - odd) / ((even - odd) + (even + odd) * power_of_two(k));
    };
    by_exponential(from, to, count, [](F64x4 x) { return within(-x, -50, 710); }, result);
}

inline void tanh(const F64x4* from, F64x4* to, Index count) {
    const auto result = [](F64x4 x, F64x4 k, F64x4 even, F64x4 odd) {
        const F64x4 scale = power_of_two(k), less_one = scale * ((odd + odd) / (even - odd)) + (scale - 1);
        return flip(less_one / (less_one + 2), x);
    };
    by_exponential(from, to, count, [](F64x4 x) { return 2 * within(abs(x), 0, 20); }, result);
}

}  // namespace ulprit
