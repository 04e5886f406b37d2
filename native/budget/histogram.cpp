// How many elements of an output are how many ULPs from the truth.
#include <array>

#include "common/decode.hpp"
#include "common/grid.hpp"

using namespace ulprit;

// count_beyond(got, codec, truth, eps, gap, edges) -> for each of six edges, how many errors are finite and over so
// many ULPs; and last, how many are not finite. Equal values have no error, and neither have two NaN.
ULPRIT_FUNCTION(count_beyond) {
    constexpr int kEdges = 6;
    PyObject *got_object, *description, *truth_object;
    Grid grid;
    double edges[kEdges];
    parse(args, "OOOdd(dddddd)", &got_object, &description, &truth_object, &grid.eps, &grid.gap, edges, edges + 1,
          edges + 2, edges + 3, edges + 4, edges + 5);
    const Buffer got(got_object), truth(truth_object);
    require(got.ndim() == 1, "the output must have one axis");
    const Codec codec(description, got);
    const Index size = got.size(), stride = got.stride(0);
    const double* exact = truth.dense<double>(size);
    std::array<std::atomic<Index>, kEdges + 1> counts{};
    {
        WithoutGil released;
        parallel_for(ceil_div(size, kChunk), kChunksPerThread / 2, [&, grid](Index chunk) {
            constexpr Index kBlock = 512;
            double values[kBlock];
            I64x4 own[kEdges + 1] = {};
            for (Index at = chunk * kChunk, end = std::min(size, at + kChunk); at < end; at += kBlock) {
                const Index length = std::min(kBlock, end - at);
                codec.decode(got.data() + at * stride, stride, length, values);
                for (Index j = 0; j < length; j += 4) {
                    const F64x4 x = load_some(values + j, length - j), t = load_some(exact + at + j, length - j);
                    const F64x4 ulps = keep((x != t) & ((x == x) | (t == t)), abs(x - t) / grid.ulp(abs(t)));
                    const I64x4 finite = ulps < kInfinity;
                    for (int e = 0; e < kEdges; ++e) own[e] -= finite & (ulps > edges[e]);
                    own[kEdges] -= ~finite;
                }
            }
            for (int e = 0; e <= kEdges; ++e) counts[e] += total(own[e]);
        });
    }
    const auto at = [&](int e) { return counts[e].load(); };
    return Py_BuildValue("nnnnnnn", at(0), at(1), at(2), at(3), at(4), at(5), at(6));
}
