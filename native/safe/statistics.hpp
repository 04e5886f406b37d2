// The statistics that safe's reductions keep. Each is a few float64 fields, for one lane or a vector of lanes.
//
//   start(state, first)        begins a slab whose first element is `first`, without counting it
//   add(state, x)              counts one element
//   join(state, other)         adds another lane of the same slab
//   close(state, n)            ends a slab of n elements
//   merge(state, n, other, m)  adds a closed slab of m elements to one of n
//
// The result is field 0, and NaN propagates in all of them.
#pragma once
#include "common/simd.hpp"

namespace ulprit::safe {

struct Sum {
    static constexpr int kFields = 1;
    template <class V>
    static ULPRIT_INLINE void start(V* state, V) {
        state[0] = V{};
    }
    template <class V>
    static ULPRIT_INLINE void add(V* state, V x) {
        state[0] += x;
    }
    template <class V>
    static ULPRIT_INLINE void join(V* state, const V* other) {
        state[0] += other[0];
    }
    static void close(double*, double) {}
    static void merge(double* state, double, const double* other, double) { join(state, other); }
};

// A sum that may add four float16 values in float32 first, which cannot overflow. Widening each of them to float64
// takes as long as reading it from memory.
struct BlockSum : Sum {};

template <bool largest>
struct Extreme {
    static constexpr int kFields = 1;
    template <class V>
    static ULPRIT_INLINE void start(V* state, V first) {
        state[0] = first;
    }
    template <class V>
    static ULPRIT_INLINE void add(V* state, V x) {
        // vmax and vmin keep a NaN that is already in the state.
        const V best = largest ? vmax(x, state[0]) : vmin(x, state[0]);
        state[0] = x != x ? x : best;
    }
    template <class V>
    static ULPRIT_INLINE void join(V* state, const V* other) {
        add(state, other[0]);
    }
    static void close(double*, double) {}
    static void merge(double* state, double, const double* other, double) { join(state, other); }
};

// The sum of squared deviations from the mean. A slab is measured from one of its own elements, which is within
// sqrt(n) standard deviations of its mean: so closing it cancels at most log2(n) of the 53 bits, wherever the data lie.
struct Spread {
    enum { kSquares, kOffset, kOrigin, kFields };
    template <class V>
    static ULPRIT_INLINE void start(V* state, V first) {
        state[kSquares] = state[kOffset] = V{};
        state[kOrigin] = first;
    }
    template <class V>
    static ULPRIT_INLINE void add(V* state, V x) {
        const V distance = x - state[kOrigin];
        state[kOffset] += distance;
        state[kSquares] += distance * distance;
    }
    template <class V>
    static ULPRIT_INLINE void join(V* state, const V* other) {
        state[kOffset] += other[kOffset];
        state[kSquares] += other[kSquares];
    }
    static void close(double* state, double n) {
        const double mean = state[kOffset] / n, squares = state[kSquares] - mean * state[kOffset];
        state[kOffset] = mean;
        state[kSquares] = squares < 0 ? 0 : squares;
    }
    // The pairwise update of Chan, Golub and LeVeque.
    static void merge(double* state, double n, const double* other, double m) {
        const double step = (other[kOrigin] - state[kOrigin]) + (other[kOffset] - state[kOffset]);
        const double share = m / (n + m);
        state[kSquares] += other[kSquares] + step * step * n * share;
        state[kOffset] += step * share;
    }
};

}  // namespace ulprit::safe
