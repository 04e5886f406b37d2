// The vector loops over one tile, in T = float or double. They sort elements into surely close, surely not
// and undecided, with margins for their own rounding; exact arithmetic has the last word on the undecided.
#pragma once
#include "compare/lanes.hpp"
#include "compare/tally.hpp"

namespace ulprit::comparison {

// Buffers are filled up with zeros to a multiple of this; a pair of zeros changes no result.
constexpr Index kPad = 32;

// How much a scan gathers. Each depth costs about twice the one before.
enum class Depth { Verdict, Totals, Mismatches };

// What the caller asks for.
struct Rule {
    Tolerance tolerance;
    bool equal_nan;
    bool brief;  // a pass needs no totals
    // ULPs are those of a format with this many significant bits, or 1 if it is 0: both arrays hold integers.
    int precision;
    double smallest_normal;
    double lowest, highest;  // at which the actual value is saturated

    double ulps(double error, double size) const {
        if (!precision) return error;
        const double binade = bit_cast<double>(bit_cast<std::uint64_t>(size) & 0x7ff0000000000000);
        return error / std::clamp(binade, smallest_normal, 0x1p1023) * double(std::uint64_t(1) << (precision - 1));
    }
};

template <class T>
struct Loops : Lanes<T> {
    using Base = Lanes<T>;
    using Base::all, Base::bits, Base::greatest, Base::keep, Base::kFraction, Base::kLanes, Base::larger;
    using Base::opaque, Base::size, Base::total;
    using typename Base::Integer, typename Base::M, typename Base::Two, typename Base::V;
    using Limits = std::numeric_limits<T>;

    // Twice the five roundings between the two sides: a tolerance, its margin, a product, a sum, a difference.
    static constexpr double kMargin = 5 * double(Limits::epsilon());
    // A tile's errors can be summed without overflow below this.
    static constexpr T kHuge = Limits::max() / (4 * kTile);

    // An element is surely close if error - rtol_low |expected| < atol_low, or its error is 0, and surely not if
    // error > atol_high + rtol_high |expected|. Both are strict, which covers a product that underflows: it is
    // off by half a subnormal step at most, and the two sides then differ by a whole one.
    T atol_low, rtol_low, atol_high, rtol_high;
    T atol_given;  // a little less than the caller's
    // A ratio is error * min(inverse_binade(expected), inverse_limit).
    T inverse_limit;
    double ulps_per_ratio;

    explicit Loops(const Rule& rule) {
        const auto below = [](double x) {
            return x < Limits::min() ? 0 : T(std::min<double>(x, Limits::max()) * (1 - kMargin));
        };
        const auto above = [](double x) {
            x = x ? std::max<double>(x, Limits::min()) * (1 + kMargin) : 0;
            return x < Limits::max() ? T(x) : Limits::infinity();
        };
        const auto [atol, rtol] = rule.tolerance;
        // Integers differ by whole numbers, so half way between two no error is undecided.
        const double middle = !rule.precision && rtol == 0 && atol < 0x1p52 ? std::floor(atol) + 0.5 : atol;
        atol_low = below(middle), atol_high = above(middle), atol_given = below(atol);
        rtol_low = below(rtol), rtol_high = above(rtol);
        // Integers come here only below 2^52, so for them the limit always applies.
        inverse_limit = T(rule.precision ? 2 / rule.smallest_normal : 0x1p-60);
        ulps_per_ratio = rule.precision ? double(std::uint64_t(1) << rule.precision) / 4 : 0x1p60;
    }

    struct Scan {
        T max_abs;  // rounded to T; not below kHuge if a value is not finite, and then nothing else here holds
        T max_ratio, largest;
        Index flushed;
        T needed_atol;
        bool close;  // surely, for every element

        // Only from a scan that explains. The counts are of the elements that are surely not close.
        bool undecided;  // `each_undecided` may have something to give
        Index smaller;
        double sum;
        T needed_rtol;
    };

    // The one loop that a tile needs. To explain, it also writes a mark for each element.
    template <Depth kDepth, class Reader>
    ULPRIT_LOOP Scan scan(Reader, const Run& run, Integer* __restrict marks) const {
        constexpr bool kExplain = kDepth == Depth::Mismatches;
        const V slope = all(rtol_low), limit = all(inverse_limit);
        const V high = all(atol_high), high_slope = all(rtol_high), given = all(atol_given),
                one_ulp = all(T(1 / ulps_per_ratio));
        const M origin = bits(one_ulp) - (Integer(2) << kFraction) + 1;
        // Always 32 bytes of partial sums, so that each instruction set gives the same bits.
        constexpr Index kSums = 32 / kVectorBytes;
        V max_abs = {}, max_ratio = {}, largest = {}, atol = all(-Limits::infinity()), rtol = {}, doubt = {},
          sums[kSums] = {};
        M nan = {}, flushed = {}, smaller = {};
        Base::template each_step<Reader>(run, [&](const char* actual, const char* expected, Index i) ULPRIT_STEP {
            const Two as = kExplain ? Reader::read(actual) : Reader::read_mixed(actual);
            const Two es = kExplain ? Reader::read(expected) : Reader::read_mixed(expected);
            for (int half : {0, 1}) {
                const V a = as[half], gap = a - es[half], error = size(gap), e = size(es[half]);
                const V needed = error - slope * e, ratio = error * vmin(Base::inverse_binade(e), limit);
                atol = vmax(needed, atol);
                max_abs = larger(error, max_abs);
                if constexpr (!Base::kAvx2Floats) nan |= opaque(error != error);
                largest = larger(e, largest);
                if constexpr (kDepth != Depth::Verdict) {
                    flushed -= Base::unless_zero(a == 0, error);
                    max_ratio = larger(ratio, max_ratio);
                }
                if constexpr (kExplain) {
                    const M far = opaque(error > high + high_slope * e);
                    sums[half % kSums] += keep(far, gap);
                    smaller -= opaque(size(a) < keep(far, e));
                    doubt = larger(keep(~far, needed), doubt);
                    rtol = vmax((error - given) / e, rtol);
                    const auto steps =
                        bit_cast<Vector<std::make_unsigned_t<Integer>>>(bits(larger(ratio, one_ulp)) - origin);
                    store(marks + i + half * kLanes, bit_cast<M>(steps >> kFraction) & far);
                }
            }
        });
        Scan found = {};
        found.max_abs = some(nan | (max_abs != max_abs)) ? Limits::infinity() : greatest(max_abs);
        found.max_ratio = greatest(max_ratio);
        found.largest = greatest(largest);
        found.flushed = total(flushed);
        found.needed_atol = greatest(atol);
        found.close = found.needed_atol < atol_low || found.max_abs == 0;
        if constexpr (kExplain) {
            // With no tolerance at all, every error is surely too large.
            found.undecided = greatest(doubt) >= atol_low && (atol_high || rtol_high);
            found.smaller = total(smaller);
            found.needed_rtol = greatest(rtol);
            for (const V& sum : sums)
                for (Index lane = 0; lane < kLanes; ++lane) found.sum += sum[lane];
        }
        return found;
    }

    // What rounding took from the largest error, given its rounded value, by Knuth's TwoSum.
    template <class Reader>
    ULPRIT_LOOP static T lost(Reader, const Run& run, T max_abs) {
        V most = all(-max_abs);
        Base::template each_step<Reader>(run, [&](const char* actual, const char* expected, Index) ULPRIT_STEP {
            const Two as = Reader::read_mixed(actual), es = Reader::read_mixed(expected);
            if (!some(larger(size(as[0] - es[0]), size(as[1] - es[1])) == max_abs)) return;
            for (int half : {0, 1}) {
                const V a = as[half], e = es[half], gap = a - e, taken = a - gap;
                const V rest = (a - (gap + taken)) + (taken - e);
                most = size(gap) == max_abs ? vmax(gap < 0 ? -rest : rest, most) : most;
            }
        });
        return greatest(most);
    }

    // As a scan that does not explain, for complex numbers by their parts. It is `close` only if each square
    // was in the range where rounding is relative.
    ULPRIT_LOOP Scan scan_complex(const T* a_real, const T* a_imaginary, const T* e_real, const T* e_imaginary,
                                  Index count) const {
        const V slope = all(rtol_low), low = all(atol_low), limit = all(inverse_limit);
        V max_abs = {}, max_ratio = {}, largest = {};
        M close = ~M{}, flushed = {};
        const auto modulus = [&](V x, V y) ULPRIT_STEP {
            const V square = x * x + y * y;
            close &= (square < kHuge) & ((square > 1 / std::sqrt(kHuge)) | (size(x) + size(y) == 0));
            return Base::root(square);
        };
        for (Index i = 0; i < count; i += kLanes) {
            const V ax = load<V>(a_real + i), ay = load<V>(a_imaginary + i), ex = load<V>(e_real + i),
                    ey = load<V>(e_imaginary + i);
            const V error = modulus(ax - ex, ay - ey), e = modulus(ex, ey);
            close &= (error * T(1 + kMargin) - slope * e < low) | (error == 0);
            flushed -= Base::unless_zero(size(ax) + size(ay) == 0, error);
            max_abs = larger(error, max_abs);
            max_ratio = larger(error * vmin(Base::inverse_binade(e), limit), max_ratio);
            largest = larger(e, largest);
        }
        return {greatest(max_abs),
                greatest(max_ratio),
                greatest(largest),
                total(flushed),
                0,
                !some(~close),
                false,
                0,
                0,
                0};
    }

    // Turns each pair with a non-finite value into zeros, and sets `marks` for those that are not close.
    ULPRIT_LOOP static NonFinite clear_non_finite(T* actual, T* expected, Index count, bool equal_nan, Integer* marks,
                                                  bool& in_expected) {
        const V infinity = all(Limits::infinity());
        const M strict = M{} - !equal_nan;
        M both_nan = {}, nan = {}, infinite = {}, only_expected = {}, expected_finite = ~M{};
        for (Index i = 0; i < count; i += kLanes) {
            const V a = load<V>(actual + i), e = load<V>(expected + i);
            const M a_finite = opaque(size(a) < infinity), e_finite = opaque(size(e) < infinity);
            const M a_nan = opaque(a != a), e_nan = opaque(e != e);
            const M kinds[] = {a_nan & e_nan & strict, a_nan & ~e_nan, ~a_finite & ~a_nan & opaque(a != e),
                               a_finite & ~e_finite};
            both_nan -= kinds[0];
            nan -= kinds[1];
            infinite -= kinds[2];
            only_expected -= kinds[3];
            expected_finite &= e_finite;
            static_assert(kNonFinite == -1, "a mask serves as the mark");
            store(marks + i, kinds[0] | kinds[1] | kinds[2] | kinds[3]);
            store(actual + i, keep(a_finite & e_finite, a));
            store(expected + i, keep(a_finite & e_finite, e));
        }
        in_expected = some(~expected_finite);
        return {total(both_nan), total(nan), total(infinite), total(only_expected)};
    }

    // Calls visit(index) for each element that is neither surely close nor surely not.
    template <class Visit>
    ULPRIT_LOOP void each_undecided(const T* actual, const T* expected, Index count, const Visit& visit) const {
        const V low = all(atol_low), high = all(atol_high), slope = all(rtol_low), high_slope = all(rtol_high);
        for (Index i = 0; i < count; i += kLanes) {
            const V signed_e = load<V>(expected + i), e = size(signed_e), error = size(load<V>(actual + i) - signed_e);
            const M open =
                Base::unless_zero(~opaque(error > high + high_slope * e) & opaque(error - slope * e >= low), error);
            if (__builtin_expect(some(open), 0))
                for (Index lane = 0; lane < kLanes; ++lane)
                    if (open[lane]) visit(i + lane);
        }
    }

    // Calls visit(index, needed atol) for each element that may not be close and needs more than `bar`,
    // which `visit` may raise.
    template <class Visit>
    ULPRIT_LOOP void each_beyond(const T* actual, const T* expected, Index count, const double& bar,
                                 const Visit& visit) const {
        const V slope = all(rtol_low);
        const auto least = [&] { return all(T(std::clamp<double>(bar, atol_low, Limits::max()))); };
        V rounded = least();
        for (Index i = 0; i < count; i += kLanes) {
            const V e = load<V>(expected + i), needed = size(load<V>(actual + i) - e) - slope * size(e);
            if (__builtin_expect(!some(needed >= rounded), 1)) continue;
            for (Index lane = 0; lane < kLanes; ++lane)
                if (needed[lane] > bar) visit(i + lane, needed[lane]);
            rounded = least();
        }
    }
};

// Adds a tile's marks to the histogram. `count` is a multiple of kPad. Whether there was any to add.
ULPRIT_LOOP inline bool count_marks(const Mark* marks, Index count, Tally& tally) {
    static_assert(kTile / kVectorBytes < 256, "a lane counts in one byte");
    using Counts = Vector<std::uint8_t>;
    constexpr int kBins = kBinStarts.size();
    Counts from[kBins + 1] = {};
    for (Index i = 0; i < count; i += kVectorBytes) {
        const auto chunk = load<Vector<Mark>>(marks + i);
        for (int bin = 0; bin < kBins; ++bin) from[bin] -= bit_cast<Counts>(chunk > kBinStarts[bin]);
    }
    for (int bin = 0; bin < kBins; ++bin) {
        std::uint16_t sum = 0;
        for (const auto lane : bit_cast<std::array<std::uint8_t, kVectorBytes>>(from[bin] - from[bin + 1])) sum += lane;
        tally.histogram[bin] += sum;
    }
    return some(from[0]);
}

}  // namespace ulprit::comparison
