// What the terms of a sum say about its rounding error. Accumulates in float64; a row with an
// infinity or NaN gives non-finite figures.
#include "common/grid.hpp"

using namespace ulprit;

namespace {

// Adding a term to a running sum rounds the term to the sum's grid. These are that grid, the one
// below it, and two that stand for kernels that scale their terms first.
constexpr double kGrids[] = {1.0, 0.5, 0.809016994, 0.618033989};
// Unrelated terms' errors add up to sqrt(n / 12) steps; only what exceeds this many of those is drift.
constexpr double kChance = 3.0;
// For unrelated terms, the sizes of this many lanes add up to 4.5 +- 0.6 times the terms' 2-norm.
constexpr Index kLanes = 32;
constexpr double kUnrelatedLanes = 7.0;

void measure(const double* terms, Index n, const Grid& grid, double* figures) {
    F64x4 lanes{}, squares{}, nonzero{}, lane_peak{}, wide_lanes[kLanes / 4] = {};
    double peak = 0;
    for (Index i = 0; i < n; i += 4) {
        const F64x4 x = load_some(terms + i, n - i);
        lanes += x;
        wide_lanes[i / 4 % (kLanes / 4)] += x;
        squares += x * x;
        nonzero += keep(x != 0, splat(1.0));
        lane_peak = vmax(abs(lanes), lane_peak);
        peak = vmax(std::fabs(total(lanes)), peak);
    }
    peak = vmax(largest(lane_peak), peak);
    // Signs with a period make lanes grow while the whole sum does not. Those of one sign may be one lane.
    F64x4 sizes{};
    for (const F64x4& lane : wide_lanes) sizes += abs(lane);
    peak = vmax((total(sizes) - kUnrelatedLanes * std::sqrt(total(squares))) / 2, peak);
    const double count = total(nonzero), ulp = grid.ulp(splat(peak))[0];
    F64x4 errors[4] = {};
    double inverses[4], drift = 0;
    for (int g = 0; g < 4; ++g) inverses[g] = 1 / (ulp * kGrids[g]);
    for (Index i = 0; i < n; i += 4) {
        const F64x4 x = load_some(terms + i, n - i);
        for (int g = 0; g < 4; ++g) errors[g] += sawtooth(x * inverses[g]);
    }
    for (int g = 0; g < 4; ++g)
        drift = vmax((std::fabs(total(errors[g])) - kChance * std::sqrt(count / 12)) * kGrids[g] * ulp, drift);
    figures[0] = count;
    figures[1] = std::sqrt(total(squares));
    figures[2] = peak;
    figures[3] = drift;
}

}  // namespace

// measure_terms(terms, out, eps, gap): for each row, the count of nonzero terms, their 2-norm, the
// largest partial sum in order or in lanes, and the error that they all make one way.
ULPRIT_FUNCTION(measure_terms) {
    PyObject *terms_object, *out_object;
    Grid grid;
    parse(args, "OOdd", &terms_object, &out_object, &grid.eps, &grid.gap);
    const Buffer terms(terms_object), out(out_object, true);
    require(terms.ndim() == 2, "the terms must have two axes");
    const Index rows = terms.shape(0), n = terms.shape(1), batch = std::max<Index>(1, kChunk / std::max<Index>(n, 1));
    const double* from = terms.dense<double>(rows * n);
    double* to = out.dense<double>(rows * 4);
    {
        WithoutGil released;
        parallel_for(ceil_div(rows, batch), n > kChunk * kChunksPerThread ? 1 : kChunksPerThread, [&](Index chunk) {
            for (Index row = chunk * batch; row < std::min(rows, (chunk + 1) * batch); ++row)
                measure(from + row * n, n, grid, to + row * 4);
        });
    }
    Py_RETURN_NONE;
}
