// From noisy runs to each element's standard error. Sums are float64. A run that is finite where the
// truth is not, or the reverse, makes the error infinite: nothing bounds that element.
#include "common/grid.hpp"

using namespace ulprit;

namespace {

constexpr Index kNeighbours = 32;
// Among estimates of one variance from four or more runs, the mean is about 1.3 times the geometric mean.
constexpr double kAlike = 2.0;
constexpr double kPooledShare = 0.5;
// Four runs leave an estimate this many times too low once in 2,000. A lower one is of a smaller element.
constexpr double kMostRaised = 32.0;

// The mean of the values if they look like estimates of one number, else 0.
double common_level(const double* values) {
    F64x4 sum{};
    U64x4 logs{};  // the bits of a positive double are close to its logarithm
    for (Index i = 0; i < kNeighbours; i += 4) {
        sum += load<F64x4>(values + i);
        logs += (load<U64x4>(values + i) & std::uint64_t(INT64_MAX)) / kNeighbours;
    }
    const double mean = total(sum) / kNeighbours, geometric = bit_cast<double>(logs[0] + logs[1] + logs[2] + logs[3]);
    return mean < kAlike * geometric ? mean : 0;
}

}  // namespace

// accumulate(run, truth, squares): adds each squared deviation to `squares`
ULPRIT_FUNCTION(accumulate) {
    PyObject *run_object, *truth_object, *squares_object;
    parse(args, "OOO", &run_object, &truth_object, &squares_object);
    const Buffer run(run_object), truth(truth_object), squares(squares_object, true);
    const double *noisy = run.dense<double>(run.size()), *exact = truth.dense<double>(run.size());
    double* sums = squares.dense<double>(run.size());
    for_each_vector(run.size(), [=](Index i, Index count) {
        const F64x4 x = load_some(noisy + i, count), t = load_some(exact + i, count);
        const I64x4 same = (x == t) | ((x != x) & (t != t));
        const F64x4 square = vmin((x - t) * (x - t), splat(kInfinity));
        store_some(sums + i, count, load_some(sums + i, count) + keep(~same, square));
    });
    Py_RETURN_NONE;
}

// standard_errors(squares, truth, out, runs, pool) -> (how many are not zero, how many are infinite)
// With `pool`, an estimate is raised toward its neighbours' where all of them agree, absolutely or
// relative to the truth: a few runs leave some far too low.
ULPRIT_FUNCTION(standard_errors) {
    PyObject *squares_object, *truth_object, *out_object;
    int runs, pool;
    parse(args, "OOOip", &squares_object, &truth_object, &out_object, &runs, &pool);
    require(runs > 0, "the count of runs must be positive");
    const Buffer squares(squares_object), truth(truth_object), out(out_object, true);
    const Index size = squares.size();
    const double *sums = squares.dense<double>(size), *exact = truth.dense<double>(size);
    double* to = out.dense<double>(size);
    std::atomic<Index> nonzero{0}, infinite{0};
    {
        WithoutGil released;
        parallel_for(ceil_div(size, kChunk), kChunksPerThread, [&](Index chunk) {
            I64x4 positive{}, unbounded{};
            for (Index at = chunk * kChunk, end = std::min(size, at + kChunk); at < end; at += kNeighbours) {
                double absolute = 0, relative = 0;
                if (pool && at + kNeighbours <= end && !(absolute = common_level(sums + at))) {
                    double ratios[kNeighbours];
                    for (Index i = 0; i < kNeighbours; ++i) ratios[i] = sums[at + i] / (exact[at + i] * exact[at + i]);
                    relative = common_level(ratios);
                }
                for (Index i = at; i < std::min(end, at + kNeighbours); i += 4) {
                    const F64x4 own = load_some(sums + i, end - i), t = load_some(exact + i, end - i);
                    const F64x4 floor = vmin((absolute + relative * t * t) * kPooledShare, own * kMostRaised);
                    store_some(to + i, end - i, root(vmax(floor, own) * (1.0 / runs)));
                    positive -= own > 0;
                    unbounded -= own == kInfinity;
                }
            }
            nonzero += total(positive);
            infinite += total(unbounded);
        });
    }
    return Py_BuildValue("nn", nonzero.load(), infinite.load());
}
