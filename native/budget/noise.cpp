// Rounding, real and simulated, on contiguous float64 arrays. Infinities and NaN pass through
// unchanged, and `out` may be the input itself.
#include "common/grid.hpp"

using namespace ulprit;

// perturb(x, out, eps, gap, tiny, always, width, frequency, phase, offset)
// Rounds on a grid of `width` ULPs that is shifted by `phase`, so equal values move alike; a high
// `frequency` makes unequal ones move independently. `offset` ULPs are added to every magnitude.
// Values that the format holds stay unless `always`. One below `tiny` may move by all of itself.
ULPRIT_FUNCTION(perturb) {
    PyObject *in_object, *out_object;
    Grid grid;
    double tiny, width, frequency, phase, offset;
    int always;
    parse(args, "OOdddpdddd", &in_object, &out_object, &grid.eps, &grid.gap, &tiny, &always, &width, &frequency, &phase,
          &offset);
    const Buffer in(in_object), out(out_object, true);
    const double* from = in.dense<double>(in.size());
    double* to = out.dense<double>(in.size());
    const I64x4 forced = I64x4{} - always;
    for_each_vector(in.size(), [=](Index i, Index count) {
        const F64x4 x = load_some(from + i, count), size = abs(x), ulp = grid.ulp(size), units = size / ulp;
        const I64x4 inexact = nearest_whole(units) != units, small = size < tiny;
        // A value far below the grid's first step is lost whole, and so is every other like it.
        const I64x4 lost = small | (size + size < ulp * width);
        const F64x4 move = lost ? (size + size) * sawtooth(splat(phase))
                                : ulp * (width * sawtooth(units * frequency + phase) + offset);
        const F64x4 moved = flip(vmax(size + move, splat(0.0)), x);
        store_some(to + i, count, (inexact | small | forced) & (size < kInfinity) ? moved : x);
    });
    Py_RETURN_NONE;
}

// representable(x, eps, gap, tiny) -> whether `perturb` would leave every value alone
ULPRIT_FUNCTION(representable) {
    PyObject* in_object;
    Grid grid;
    double tiny;
    parse(args, "Oddd", &in_object, &grid.eps, &grid.gap, &tiny);
    const Buffer in(in_object);
    const Index size = in.size();
    const double* from = in.dense<double>(size);
    std::atomic<bool> exact{true};
    {
        WithoutGil released;
        parallel_for(ceil_div(size, kChunk), kChunksPerThread, [&](Index chunk) {
            if (!exact.load(std::memory_order_relaxed)) return;
            I64x4 moves{};
            for (Index i = chunk * kChunk, end = std::min(size, i + kChunk); i < end; i += 4) {
                const F64x4 x = abs(load_some(from + i, end - i)), units = x / grid.ulp(x);
                moves |= ((nearest_whole(units) != units) | (x < tiny)) & (x > 0) & (x < kInfinity);
            }
            if (any(moves)) exact = false;
        });
    }
    return PyBool_FromLong(exact);
}

// scatter(x, out, sigma, seed, own, shared)
// Adds sigma * (own * r + shared * sign(x)), where r is a hash of x with mean 0 and variance 1. |r|
// stays near 1, so that a few runs measure the spread well.
ULPRIT_FUNCTION(scatter) {
    PyObject *in_object, *out_object, *sigma_object;
    unsigned long long seed;
    double own, shared;
    parse(args, "OOOKdd", &in_object, &out_object, &sigma_object, &seed, &own, &shared);
    const Buffer in(in_object), out(out_object, true), sigma(sigma_object);
    const double *from = in.dense<double>(in.size()), *spread = sigma.dense<double>(in.size());
    double* to = out.dense<double>(in.size());
    for_each_vector(in.size(), [=](Index i, Index count) {
        const F64x4 x = load_some(from + i, count), scale = load_some(spread + i, count);
        U64x4 hash = bit_cast<U64x4>(x) ^ std::uint64_t(seed);
        hash = (hash ^ hash >> 32) * 0x9e3779b97f4a7c15u;
        hash = (hash ^ hash >> 29) * 0xd1b54a32d192ed03u;
        // Uniform on +-[1, 2), then on +-[0.48, 1.44), whose mean square is 1.
        const F64x4 r = bit_cast<F64x4>((hash & 0x800fffffffffffffu) | 0x3ff0000000000000u);
        const F64x4 noise = flip((abs(r) - 0.5) * (0.96 * own), r) + flip(splat(shared), x);
        store_some(to + i, count, (scale < kInfinity) & (scale > 0) ? x + scale * noise : x);
    });
    Py_RETURN_NONE;
}

// quantize(x, out, eps, gap, flush, top, beyond, direction)
// Rounds to nearest even (direction 0), toward zero (-1) or away from it (1). A magnitude below
// `flush` becomes zero, and one above `top` becomes `beyond`.
ULPRIT_FUNCTION(quantize) {
    PyObject *in_object, *out_object;
    Grid grid;
    double flush, top, beyond;
    int direction;
    parse(args, "OOdddddi", &in_object, &out_object, &grid.eps, &grid.gap, &flush, &top, &beyond, &direction);
    const Buffer in(in_object), out(out_object, true);
    const double* from = in.dense<double>(in.size());
    double* to = out.dense<double>(in.size());
    for_each_vector(in.size(), [=](Index i, Index count) {
        const F64x4 x = load_some(from + i, count), size = abs(x), ulp = grid.ulp(size), units = size / ulp;
        F64x4 whole = units < 0x1p51 ? nearest_whole(units) : units;
        if (direction < 0) whole -= keep(whole > units, splat(1.0));
        if (direction > 0) whole += keep(whole < units, splat(1.0));
        F64x4 y = whole * ulp;
        y = y > top ? splat(beyond) : keep(y >= flush, y);
        store_some(to + i, count, size < kInfinity ? flip(y, x) : x);
    });
    Py_RETURN_NONE;
}
