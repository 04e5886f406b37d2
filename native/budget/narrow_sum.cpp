// The sum of a faulty kernel, for diagnosis: its lanes are rounded to a narrow grid of unlimited
// range after every step, and are combined in float64.
#include "common/grid.hpp"

using namespace ulprit;

// narrow_sum(terms, out, eps, lanes, block): each `block` terms of a row are added exactly, rounded,
// and added to the next lane in turn.
ULPRIT_FUNCTION(narrow_sum) {
    PyObject *terms_object, *out_object;
    Grid grid{0, 0x1p-1000};
    Index lanes, block;
    parse(args, "OOdnn", &terms_object, &out_object, &grid.eps, &lanes, &block);
    const Buffer terms(terms_object), out(out_object, true);
    require(terms.ndim() == 2, "the terms must have two axes");
    require(lanes >= 1 && lanes <= 1 << 16 && block >= 1 && block <= 1 << 30, "the lanes or the block are out of range");
    const Index rows = terms.shape(0), n = terms.shape(1);
    const double* from = terms.dense<double>(rows * n);
    double* to = out.dense<double>(rows);
    const auto narrow = [grid](F64x4 x) {
        const F64x4 ulp = grid.ulp(x);
        return abs(x) < kInfinity ? nearest_whole(x / ulp) * ulp : x;
    };
    {
        WithoutGil released;
        parallel_for(ceil_div(rows, 4), std::max<Index>(1, kChunk / (n + 1)), [&](Index group) {
            const Index first = 4 * group, count = std::min<Index>(4, rows - first);
            std::vector<double> sums(4 * lanes);
            for (Index start = 0, lane = 0; start < n; start += block, lane = lane + 1 < lanes ? lane + 1 : 0) {
                F64x4 part{};
                for (Index row = 0; row < count; ++row)
                    for (Index i = start; i < std::min(n, start + block); ++i) part[row] += from[(first + row) * n + i];
                store(&sums[4 * lane], narrow(load<F64x4>(&sums[4 * lane]) + narrow(part)));
            }
            F64x4 whole{};
            for (Index lane = 0; lane < lanes; ++lane) whole += load<F64x4>(&sums[4 * lane]);
            store_some(to + first, count, whole);
        });
    }
    Py_RETURN_NONE;
}
