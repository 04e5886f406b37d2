// An output against its budget, in one pass with float64 sums. NaN matches only NaN, except where
// nothing bounds the element or where the format has no other way to overflow.
#include <optional>

#include "decode.hpp"
#include "grid.hpp"

using namespace ulprit;

namespace {

struct Rule {
    Grid grid;
    double top;         // the format's largest value
    double flush;       // a truth below this may come out as zero
    double sigmas;      // standard errors allowed
    double ulps;        // plus ULPs of the output's format
    double relative;    // plus this share of the truth
    double variance;    // of the last rounding, in squared ULPs
    double clip;        // the most that one element adds to the sums
    int saturates;      // whether `top` or NaN may stand for an overflow
};

struct Tally {
    Index outside = 0, counted = 0, worst_at = -1;
    double sum = 0, squares = 0, worst = -1;

    void merge(const Tally& other) {
        outside += other.outside, counted += other.counted, sum += other.sum, squares += other.squares;
        if (other.worst > worst) worst = other.worst, worst_at = other.worst_at;
    }
};

// Error over allowance for an element that is not an ordinary finite number on both sides.
double unusual(double got, double truth, double allowed, const Rule& rule) {
    if (allowed == kInfinity || got == truth) return 0;
    if (std::isnan(truth)) return std::isnan(got) ? 0 : kInfinity;
    if (got == 0 && std::fabs(truth) < rule.flush) return 0;
    if (std::fabs(truth) + allowed > rule.top) {
        if (got == std::copysign(kInfinity, truth)) return 0;
        if (rule.saturates && got == std::copysign(rule.top, truth)) return 0;
        if (rule.saturates && std::isnan(got) && std::fabs(truth) > rule.top) return 0;
    }
    return vmin(std::fabs(got - truth) / allowed, kInfinity);
}

}  // namespace

// judge(got, codec, truth, sigma, rule, ratios, allowances) -> (outside, counted, sum, squares, worst, worst_at)
// `got` has one axis, of any stride. The sums are of errors in standard errors, signed away from zero,
// over the elements that can err. `worst` is the largest error over allowance. The last two arguments
// are None, or arrays to fill.
ULPRIT_FUNCTION(judge) {
    PyObject *got_object, *description, *truth_object, *sigma_object, *ratios_object, *allowances_object;
    Rule rule;
    parse(args, "OOOO(dddddddddp)OO", &got_object, &description, &truth_object, &sigma_object, &rule.grid.eps,
          &rule.grid.gap, &rule.top, &rule.flush, &rule.sigmas, &rule.ulps, &rule.relative, &rule.variance,
          &rule.clip, &rule.saturates, &ratios_object, &allowances_object);
    const Buffer got(got_object), truth(truth_object), sigma(sigma_object);
    require(got.ndim() == 1, "the output must have one axis");
    const Codec codec(description, got);
    const Index size = got.size(), stride = got.stride(0);
    const double *exact = truth.dense<double>(size), *spread = sigma.dense<double>(size);
    std::optional<Buffer> ratios_buffer, allowances_buffer;
    double *ratios = nullptr, *allowances = nullptr;
    if (ratios_object != Py_None) {
        ratios = ratios_buffer.emplace(ratios_object, true).dense<double>(size);
        allowances = allowances_buffer.emplace(allowances_object, true).dense<double>(size);
    }
    std::vector<Tally> tallies(ceil_div(size, kChunk));
    {
        WithoutGil released;
        parallel_for(Index(tallies.size()), kChunksPerThread / 2, [&, rule](Index chunk) {
            constexpr Index kBlock = 512;
            double values[kBlock];
            Tally tally;
            F64x4 sum{}, squares{};
            I64x4 outside{}, counted{};
            for (Index at = chunk * kChunk, end = std::min(size, at + kChunk); at < end; at += kBlock) {
                const Index length = std::min(kBlock, end - at);
                codec.decode(got.data() + at * stride, stride, length, values);
                for (Index j = 0; j < length; j += 4) {
                    const Index i = at + j, count = length - j;
                    const F64x4 g = load_some(values + j, count), t = load_some(exact + i, count);
                    const F64x4 s = load_some(spread + i, count), magnitude = keep(abs(t) < kInfinity, abs(t));
                    const F64x4 reach = rule.sigmas * s + rule.relative * magnitude, error = g - t;
                    const F64x4 ulp = rule.grid.ulp(magnitude);
                    // The ULP changes at a power of two; the side on which the output lies decides.
                    const F64x4 side = vmin(vmax(abs(g), magnitude * (1 - rule.grid.eps)), magnitude + reach);
                    const F64x4 allowed = reach + rule.ulps * rule.grid.ulp(side);
                    const I64x4 usual = (abs(error) < kInfinity) & (magnitude + reach <= rule.top) &
                                        ((magnitude >= rule.flush) | (g != 0) | (t == 0));
                    F64x4 ratio = abs(error) / allowed;
                    if (any(~usual))
                        for (int lane = 0; lane < 4; ++lane)
                            if (!usual[lane]) ratio[lane] = unusual(g[lane], t[lane], allowed[lane], rule);
                    outside -= ratio > 1;
                    // Values that round to zero whatever happens would only dilute the statistics.
                    const I64x4 counts = usual & (magnitude + s + abs(g) > 0.5 * ulp);
                    const F64x4 units = keep(counts, flip(error, t) / root(s * s + rule.variance * ulp * ulp));
                    const F64x4 z = vmax(vmin(units, splat(rule.clip)), splat(-rule.clip));
                    counted -= counts, sum += z, squares += z * z;
                    if (any(ratio > tally.worst))
                        for (int lane = 0; lane < std::min<Index>(4, count); ++lane)
                            if (ratio[lane] > tally.worst) tally.worst = ratio[lane], tally.worst_at = i + lane;
                    if (ratios) store_some(ratios + i, count, ratio), store_some(allowances + i, count, allowed);
                }
            }
            for (int lane = 0; lane < 4; ++lane) tally.outside += outside[lane], tally.counted += counted[lane];
            tally.sum = total(sum), tally.squares = total(squares);
            tallies[chunk] = tally;
        });
    }
    Tally all;
    for (const Tally& tally : tallies) all.merge(tally);
    return Py_BuildValue("nndddn", all.outside, all.counted, all.sum, all.squares, all.worst, all.worst_at);
}
