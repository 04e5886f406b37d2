// An output against its budget, in one pass with float64 sums. NaN matches only NaN, except where
// nothing bounds the element or where the format has no other way to overflow.
#include <optional>

#include "common/decode.hpp"
#include "common/grid.hpp"

using namespace ulprit;

namespace {

// Every element is tested, but beyond this size a scattered quarter gives the mean and the root mean
// square to 0.004, far finer than their limits.
constexpr Index kSampledFrom = 1 << 18;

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

// To 5 parts in a million, from the exponent's bits and two Newton steps: a division and a square root
// would take as long as the rest of the loop.
ULPRIT_INLINE F64x4 inverse_root(F64x4 x) {
    F64x4 y = bit_cast<F64x4>(0x5fe6eb50c7b537a9u - (bit_cast<U64x4>(x) >> 1));
    const F64x4 half = 0.5 * x;
    y *= 1.5 - half * y * y;
    return y * (1.5 - half * y * y);
}

class Judge {
   public:
    Judge(const Rule& rule, double* ratios, double* allowances) : rule_(rule), ratios_(ratios), allowances_(allowances) {}

    // Four elements from index i, of which `count` are real.
    ULPRIT_INLINE void take(F64x4 got, F64x4 truth, F64x4 sigma, Index i, Index count, bool sampled) {
        const F64x4 magnitude = abs(truth), error = got - truth, ulp = rule_.grid.ulp(magnitude);
        const F64x4 reach = rule_.sigmas * sigma + rule_.relative * magnitude;
        // Most elements are inside, are not the worst so far, and are not below the truth's binade.
        I64x4 usual = (abs(error) <= ceiling_ * (reach + rule_.ulps * ulp)) & (magnitude + reach <= rule_.top) &
                      (abs(got) >= Grid::binade(magnitude));
        if (__builtin_expect(any(~usual) || ratios_, 0)) usual = look_closely(got, truth, sigma, i, count);
        if (!sampled) return;
        // Values that round to zero whatever happens would only dilute the statistics.
        const I64x4 counts = usual & (magnitude + sigma + abs(got) > 0.5 * ulp);
        const F64x4 units = flip(error, truth) * inverse_root(sigma * sigma + rule_.variance * ulp * ulp);
        const F64x4 z = keep(counts, vmax(vmin(units, splat(rule_.clip)), splat(-rule_.clip)));
        counted_ -= counts, sum_ += z, squares_ += z * z;
    }

    Tally finish() {
        tally_.counted = counted_[0] + counted_[1] + counted_[2] + counted_[3];
        tally_.sum = total(sum_), tally_.squares = total(squares_);
        return tally_;
    }

   private:
    // Gives the lanes that hold ordinary numbers on both sides.
    ULPRIT_INLINE I64x4 look_closely(F64x4 got, F64x4 truth, F64x4 sigma, Index i, Index count) {
        const F64x4 magnitude = keep(abs(truth) < kInfinity, abs(truth)), distance = abs(got - truth);
        const F64x4 reach = rule_.sigmas * sigma + rule_.relative * magnitude;
        // The ULP changes at a power of two; the side on which the output lies decides.
        const F64x4 side = vmin(vmax(abs(got), magnitude * (1 - rule_.grid.eps)), magnitude + reach);
        const F64x4 allowed = reach + rule_.ulps * rule_.grid.ulp(side);
        const I64x4 usual = (distance < kInfinity) & (magnitude + reach <= rule_.top) & (reach < kInfinity) &
                            ((magnitude >= rule_.flush) | (got != 0) | (truth == 0));
        F64x4 ratio = distance / allowed;
        for (int lane = 0; lane < std::min<Index>(4, count); ++lane) {
            if (!usual[lane]) ratio[lane] = unusual(got[lane], truth[lane], allowed[lane], rule_);
            tally_.outside += ratio[lane] > 1;
            if (ratio[lane] > tally_.worst) tally_.worst = ratio[lane], tally_.worst_at = i + lane;
        }
        ceiling_ = std::min(tally_.worst, 1.0);
        if (ratios_) store_some(ratios_ + i, count, ratio), store_some(allowances_ + i, count, allowed);
        return usual;
    }

    const Rule rule_;
    double *const ratios_, *const allowances_;
    double ceiling_ = -1;
    Tally tally_;
    F64x4 sum_{}, squares_{};
    I64x4 counted_{};
};

}  // namespace

// judge(got, codec, truth, sigma, rule, ratios, allowances) -> (outside, counted, sum, squares, worst, worst_at)
// `got` has one axis, of any stride, and `sigma` may have a stride of 0.
// The sums are of errors in standard errors, signed away from zero,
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
    constexpr Index kBlock = 512;
    const bool even = size && sigma.ndim() == 1 && sigma.size() == size && sigma.itemsize() == 8 && !sigma.stride(0);
    const std::vector<double> repeated(even ? kBlock : 0, even ? load<double>(sigma.data()) : 0.0);
    const double *exact = truth.dense<double>(size), *spreads = even ? nullptr : sigma.dense<double>(size);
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
            double values[kBlock];
            Judge judge(rule, ratios, allowances);
            for (Index at = chunk * kChunk, end = std::min(size, at + kChunk); at < end; at += kBlock) {
                const Index length = std::min(kBlock, end - at);
                codec.decode(got.data() + at * stride, stride, length, values);
                const bool sampled = size <= kSampledFrom || std::uint32_t(at / kBlock * 0x9e3779b9u) >> 30 == 0;
                const double* spread = even ? repeated.data() : spreads + at;
                Index j = 0;
                for (; j + 4 <= length; j += 4)
                    judge.take(load<F64x4>(values + j), load<F64x4>(exact + at + j), load<F64x4>(spread + j), at + j, 4, sampled);
                if (const Index rest = length - j)
                    judge.take(load_some(values + j, rest), load_some(exact + at + j, rest),
                               load_some(spread + j, rest), at + j, rest, sampled);
            }
            tallies[chunk] = judge.finish();
        });
    }
    Tally all;
    for (const Tally& tally : tallies) all.merge(tally);
    return Py_BuildValue("nndddn", all.outside, all.counted, all.sum, all.squares, all.worst, all.worst_at);
}
