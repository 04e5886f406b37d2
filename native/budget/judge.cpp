// An output against its budget, in one pass with float64 sums. NaN matches only NaN, except where
// nothing bounds the element or where the format has no other way to overflow.
#include <optional>

#include "common/decode.hpp"
#include "common/grid.hpp"

using namespace ulprit;

namespace {

// Every element is tested, but a scattered share with this many elements gives the mean and the root mean
// square to 0.002, far finer than their limits.
constexpr Index kCounted = 1 << 18;
// Elements are decoded in blocks, and are cleared or looked at closely in groups.
constexpr Index kBlock = 512, kGroup = 32;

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

struct Block {
    const double *got, *truth, *sigma;
    Index start, length;
};

class Judge {
   public:
    // An element with at most the ratio `known` is not the worst.
    Judge(const Rule& rule, double known, double* ratios, double* allowances)
        : rule_(rule), ceiling_(std::min(known, 1.0)), ratios_(ratios), allowances_(allowances) {}

    void test(const Block& block) {
        for (Index at = 0; (at = next_suspect(block, at)) < block.length; at += kGroup) look_closely(block, at);
    }

    // The test of `next_suspect` in float32, which is twice as quick, for a whole block with no standard errors.
    // It holds for formats that are much coarser.
    __attribute__((noinline)) bool is_clear(const float* got, const double* truth) const {
        const double ulps = ceiling_ * rule_.ulps * (1 - 0x1p-20);
        const float eps = float(ulps * rule_.grid.eps), gap = float(ulps * rule_.grid.gap - 0x1p-148);
        // What the truth loses in float32 comes off the allowance.
        const float relative = float(ceiling_ * rule_.relative - 0x1p-23);
        I32x8 clear = I32x8{} - (ceiling_ > 0);
#pragma GCC unroll 1
        for (Index i = 0; i < kBlock; i += 8) {
            prefetch(truth + i, 8 * kBlock);
            const F32x8 x = load<F32x8>(got + i), exact = narrow(truth + i), size = abs(exact);
            // The truth may have been rounded up to the next binade.
            const F32x8 side = vmin(abs(x), size * (1 - 0x1p-23f));
            const F32x8 ulp = vmax(bit_cast<F32x8>(bit_cast<I32x8>(side) & 0x7f800000) * eps, splat(gap));
            clear &= abs(x - exact) - (relative * size + ulp) <= 0;
        }
        return !any(~clear);
    }

    void count(const Block& block) {
        const Rule rule = rule_;
        F64x4 sum{}, squares{};
        I64x4 counted{};
        for (Index i = 0; i < block.length; i += 4) {
            const Lanes x(block, i, rule);
            const F64x4 ulp = rule.grid.ulp(x.magnitude);
            // Values that round to zero whatever happens would only dilute the statistics.
            const I64x4 counts = x.usual(rule) & (x.magnitude + x.sigma + abs(x.got) > 0.5 * ulp) & x.real;
            const F64x4 variance = x.sigma * x.sigma + rule.variance * ulp * ulp;
            const F64x4 units = flip(x.got - x.truth, x.truth) * inverse_root(variance);
            const F64x4 z = keep(counts, vmax(vmin(units, splat(rule.clip)), splat(-rule.clip)));
            counted -= counts, sum += z, squares += z * z;
        }
        tally.counted += total(counted), tally.sum += total(sum), tally.squares += total(squares);
    }

    Tally tally;

   private:
    struct Lanes {
        F64x4 got, truth, sigma, magnitude, reach;
        I64x4 real;  // false past the block's end

        ULPRIT_INLINE Lanes(const Block& block, Index i, const Rule& rule)
            : got(load_some(block.got + i, block.length - i)),
              truth(load_some(block.truth + i, block.length - i)),
              sigma(load_some(block.sigma + i, block.length - i)),
              magnitude(keep(abs(truth) < kInfinity, abs(truth))),
              reach(rule.sigmas * sigma + rule.relative * magnitude),
              real(I64x4{0, 1, 2, 3} < block.length - i) {}

        // Whether both sides are ordinary numbers.
        ULPRIT_INLINE I64x4 usual(const Rule& rule) const {
            return (abs(got - truth) < kInfinity) & (magnitude + reach <= rule.top) &
                   ((magnitude >= rule.flush) | (got != 0) | (truth == 0));
        }
    };

    // Most groups are inside, and hold nothing worse than the worst so far. Gives the first from `at` on that may
    // be otherwise, by the least that a ULP can be.
    __attribute__((noinline)) Index next_suspect(const Block& block, Index at) const {
        if (ratios_ || ceiling_ < 0) return at;
        const double sigmas = ceiling_ * rule_.sigmas, relative = ceiling_ * rule_.relative;
        const double ulps = ceiling_ * rule_.ulps;
        const Grid grid{ulps * rule_.grid.eps, ulps * rule_.grid.gap};
        for (; at + kGroup <= block.length; at += kGroup) {
            I64x4 clear = I64x4{} - 1;
#pragma GCC unroll 1
            for (Index i = at; i < at + kGroup; i += 4) {
                // The hardware's prefetcher rests while the next block is decoded.
                prefetch(block.truth + i, 8 * kBlock);
                const F64x4 got = load<F64x4>(block.got + i), truth = load<F64x4>(block.truth + i), size = abs(truth);
                const F64x4 reach = sigmas * load<F64x4>(block.sigma + i) + relative * size;
                // As a difference, so that two infinities give NaN.
                clear &= abs(got - truth) - (reach + grid.ulp(vmin(abs(got), size))) <= 0;
            }
            if (any(~clear)) break;
        }
        return at;
    }

    void look_closely(const Block& block, Index at) {
        const Rule rule = rule_;
        I64x4 outside{};
        for (Index i = at; i < std::min(block.length, at + kGroup); i += 4) {
            const Lanes x(block, i, rule);
            // The ULP changes at a power of two; the side on which the output lies decides.
            const F64x4 side = vmin(vmax(abs(x.got), x.magnitude * (1 - rule.grid.eps)), x.magnitude + x.reach);
            const F64x4 allowed = x.reach + rule.ulps * rule.grid.ulp(side);
            F64x4 ratio = abs(x.got - x.truth) / allowed;
            if (const I64x4 usual = x.usual(rule); any(~usual))
                for (int lane = 0; lane < 4; ++lane)
                    if (!usual[lane]) ratio[lane] = unusual(x.got[lane], x.truth[lane], allowed[lane], rule);
            outside -= (ratio > 1) & x.real;
            if (any((ratio > tally.worst) & x.real))
                for (int lane = 0; lane < 4; ++lane)
                    if (x.real[lane] && ratio[lane] > tally.worst)
                        tally.worst = ratio[lane], tally.worst_at = block.start + i + lane;
            if (ratios_) store_some(ratios_ + block.start + i, block.length - i, ratio);
            if (allowances_) store_some(allowances_ + block.start + i, block.length - i, allowed);
        }
        tally.outside += total(outside);
        ceiling_ = std::max(ceiling_, std::min(tally.worst, 1.0));
    }

    const Rule rule_;
    double ceiling_;
    double *const ratios_, *const allowances_;
};

}  // namespace

// judge(got, codec, truth, sigma, rule, ratios, allowances) -> (outside, counted, sum, squares, worst, worst_at)
// `got` has one axis, of any stride, and `sigma` may have a stride of 0.
// The sums are of errors in standard errors, signed away from zero,
// over the elements that can err. `worst` is the largest error over allowance. The last two arguments
// are arrays to fill, or the last or both are None.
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
    const bool even = size && sigma.ndim() == 1 && sigma.size() == size && sigma.itemsize() == 8 && !sigma.stride(0);
    const std::vector<double> repeated(even ? kBlock : 0, even ? load<double>(sigma.data()) : 0.0);
    const double *exact = truth.dense<double>(size), *spreads = even ? nullptr : sigma.dense<double>(size);
    std::optional<Buffer> ratios_buffer, allowances_buffer;
    double *ratios = nullptr, *allowances = nullptr;
    if (ratios_object != Py_None) ratios = ratios_buffer.emplace(ratios_object, true).dense<double>(size);
    if (ratios && allowances_object != Py_None)
        allowances = allowances_buffer.emplace(allowances_object, true).dense<double>(size);
    const bool coarse = even && repeated[0] == 0 && !ratios && codec.width <= 2 && rule.grid.eps >= 0x1p-12;
    std::vector<Tally> tallies(ceil_div(size, kChunk));
    std::atomic<double> worst{-1};
    {
        WithoutGil released;
        parallel_for(Index(tallies.size()), kChunksPerThread / 2, [&](Index chunk) {
            alignas(32) double values[kBlock];
            alignas(32) float floats[kBlock];
            // A hair less than another chunk's worst, so that the first of equals wins with any threads.
            const double known = worst.load(std::memory_order_relaxed);
            Judge judge(rule, known > 0 ? known * (1 - 0x1p-40) : -1, ratios, allowances);
            for (Index at = chunk * kChunk, end = std::min(size, at + kChunk); at < end; at += kBlock) {
                const Block block{values, exact + at, even ? repeated.data() : spreads + at, at,
                                  std::min(kBlock, end - at)};
                const char* bits = got.data() + at * stride;
                const bool counts = std::uint32_t(at / kBlock * 0x9e3779b9u) * 0x1p-32 * size < kCounted;
                for (Index i = 0; i < kBlock; i += 32) prefetch(bits, (2 * kBlock + i) * stride);
                if (coarse && !counts && block.length == kBlock) {
                    codec.decode(bits, stride, kBlock, floats);
                    if (judge.is_clear(floats, block.truth)) continue;
                }
                codec.decode(bits, stride, block.length, values);
                judge.test(block);
                if (counts) judge.count(block);
            }
            tallies[chunk] = judge.tally;
            if (judge.tally.worst > known) worst.store(judge.tally.worst, std::memory_order_relaxed);
        });
    }
    Tally all;
    for (const Tally& tally : tallies) all.merge(tally);
    return Py_BuildValue("nndddn", all.outside, all.counted, all.sum, all.squares, all.worst, all.worst_at);
}
