// The vector loops over one tile, in T = float or double. They sort elements into surely close, surely not
// and undecided, with margins for their own rounding; exact arithmetic has the last word on the undecided.
#pragma once
#include "compare_tally.hpp"

namespace ulprit::comparison {

// The width of a register: GCC compares a wider vector lane by lane.
#if defined(__AVX2__)
constexpr Index kVectorBytes = 32;
#else
constexpr Index kVectorBytes = 16;
#endif
// Buffers are filled up with zeros to a multiple of this; a pair of zeros changes no result.
constexpr Index kPad = 32;

// What the caller asks for.
struct Rule {
    Tolerance tolerance;
    bool equal_nan;
    // ULPs are those of a format with this many significant bits, or 1 if it is 0: both arrays hold integers.
    int precision;
    double smallest_normal;
    double lowest, highest;  // at which the actual value is saturated

    double ulps(double error, double size) const {
        if (!precision) return error;
        const double binade = bit_cast<double>(bit_cast<std::uint64_t>(size) & 0x7ff0000000000000);
        const double unit = std::clamp(binade, smallest_normal, 0x1p1023);
        return error / unit * double(std::uint64_t(1) << (precision - 1));
    }
};

template <class T>
struct Register {
    typedef T Type __attribute__((vector_size(kVectorBytes)));
};
template <class T>
using Vector = typename Register<T>::Type;

template <class T>
struct Loops {
    using Integer = std::conditional_t<sizeof(T) == 4, std::int32_t, std::int64_t>;
    using Limits = std::numeric_limits<T>;
    using V = Vector<T>;
    using M = Vector<Integer>;
    static constexpr Index kLanes = kVectorBytes / sizeof(T);
    static constexpr int kFraction = Limits::digits - 1;
    static constexpr Integer kMagnitude = std::numeric_limits<Integer>::max();
    static constexpr Integer kExponent = kMagnitude >> kFraction << kFraction;
    // Twice the five roundings between the two sides: a tolerance, its margin, a product, a sum, a difference.
    static constexpr double kMargin = 5 * double(Limits::epsilon());
    // A tile's errors can be summed without overflow below this.
    static constexpr T kHuge = Limits::max() / (4 * kTile);

    static ULPRIT_INLINE V all(T x) { return x - V{}; }
    static ULPRIT_INLINE M bits(V x) { return bit_cast<M>(x); }
    static ULPRIT_INLINE V size(V x) { return bit_cast<V>(bits(x) & kMagnitude); }
    static ULPRIT_INLINE V keep(M mask, V x) { return bit_cast<V>(bits(x) & mask); }
    // 2 / 2^floor(log2 |x|), by turning the exponent's bits over; infinite for zero and subnormals.
    static ULPRIT_INLINE V inverse_binade(V x) { return bit_cast<V>(~bits(x) & kExponent); }
    // For values without a sign, whose bits are in the order of their sizes, NaN last. Integer maxima are
    // the quicker kind, where the instruction set has them.
    static ULPRIT_INLINE V larger(V x, V y) {
        if constexpr (sizeof(T) == 4 && kVectorBytes == 32) return bit_cast<V>(vmax(bits(x), bits(y)));
        return vmax(x, y);
    }
    static ULPRIT_INLINE T greatest(V x) {
        T top = x[0];
        for (Index lane = 1; lane < kLanes; ++lane) top = vmax(x[lane], top);
        return top;
    }
    static ULPRIT_INLINE Index total(M x) {
        Integer sum = 0;
        for (Index lane = 0; lane < kLanes; ++lane) sum += x[lane];
        return sum;
    }
    static ULPRIT_INLINE bool some(M mask) {
        if constexpr (kVectorBytes == 32) return any(mask);
        const auto words = load<std::array<std::uint64_t, 2>>(&mask);
        return words[0] | words[1];
    }

    // Ways to read two vectors. A scan does not mind the order of their lanes.
    struct Plain {
        static constexpr Index kWidth = sizeof(T);
        static ULPRIT_INLINE std::array<V, 2> read(const char* from) {
            return {load<V>(from), load<V>(from + kVectorBytes)};
        }
    };
    struct BFloat16 {
        static constexpr Index kWidth = 2;
        using Pairs = Vector<std::uint32_t>;
        static ULPRIT_INLINE std::array<V, 2> read(const char* from) {
            const Pairs pairs = load<Pairs>(from);
            return {bit_cast<V>(pairs << 16), bit_cast<V>(pairs & 0xffff0000u)};
        }
    };
#if defined(__F16C__)
    struct Float16 {
        static constexpr Index kWidth = 2;
        static ULPRIT_INLINE std::array<V, 2> read(const char* from) { return {load_float16(from), load_float16(from + 16)}; }
    };
#endif

    T atol_low, rtol_low, atol_high, rtol_high;  // an error up to the low bound is close; above the high one, not
    T atol_given;                                // a little less than the caller's
    T inverse_low, inverse_high;                 // limits of inverse_binade
    double ulps_per_ratio;

    explicit Loops(const Rule& rule) {
        const auto below = [](double x) { return T(std::min<double>(x, Limits::max()) * (1 - kMargin)); };
        const auto above = [](double x) { return x * (1 + kMargin) < Limits::max() ? T(x * (1 + kMargin)) : Limits::infinity(); };
        const auto [atol, rtol] = rule.tolerance;
        // Integers differ by whole numbers, so half way between two no error is undecided.
        const double middle = !rule.precision && rtol == 0 && atol < 0x1p52 ? std::floor(atol) + 0.5 : atol;
        // Below the normal range a rounding is not relative: the smallest normal covers it.
        atol_low = below(middle) - Limits::min();
        atol_high = above(middle) + Limits::min();
        rtol_low = rtol < Limits::min() ? 0 : below(rtol);
        rtol_high = rtol == 0 ? 0 : above(std::max<double>(rtol, Limits::min()));
        atol_given = atol < Limits::min() ? 0 : below(atol);
        inverse_high = rule.precision ? T(2 / std::max<double>(rule.smallest_normal, Limits::min())) : 1;
        inverse_low = rule.precision ? 0 : 1;
        ulps_per_ratio = rule.precision ? double(std::uint64_t(1) << rule.precision) / 4 : 1;
    }

    struct Scan {
        bool close;    // surely, for every element
        T max_abs;     // rounded to T; not below kHuge if a value is not finite, and then nothing here holds
        T max_ratio;   // of an error to half the binade of the expected value
        T largest;     // of |expected|
        Index flushed;
    };

    // The one loop that a passing tile needs.
    template <class Reader>
    Scan scan(const char* actual, const char* expected, Index count) const {
        const V atol = all(atol_low), rtol = all(rtol_low), limit = all(inverse_high);
        V max_abs = {}, max_ratio = {}, largest = {};
        M close = ~M{}, nan = {}, flushed = {};
        const auto step = [&](const char* actual_at, const char* expected_at) __attribute__((always_inline)) {
            const auto as = Reader::read(actual_at), es = Reader::read(expected_at);
            for (int half : {0, 1}) {
                const V a = as[half], e = size(es[half]), error = size(a - es[half]);
                const M equal = error == 0;
                close &= equal | (error <= atol + rtol * e);
                flushed -= (a == 0) & ~equal;
                max_abs = larger(error, max_abs);
                if constexpr (sizeof(T) != 4 || kVectorBytes != 32) nan |= error != error;
                max_ratio = larger(error * vmin(inverse_binade(e), limit), max_ratio);
                largest = larger(e, largest);
            }
        };
        constexpr Index kStep = 2 * kLanes * Reader::kWidth;
        const Index bytes = count * Reader::kWidth;
        Index i = 0;
        for (; i + kStep <= bytes; i += kStep) step(actual + i, expected + i);
        if (i < bytes) {
            char tails[2][kStep] = {};
            std::memcpy(tails[0], actual + i, bytes - i);
            std::memcpy(tails[1], expected + i, bytes - i);
            step(tails[0], tails[1]);
        }
        const T top = some(nan | (max_abs != max_abs)) ? Limits::infinity() : greatest(max_abs);
        return {!some(~close), top, greatest(max_ratio), greatest(largest), total(flushed)};
    }

    // Turns each pair with a non-finite value into zeros, and sets `marks` for those that are not close.
    static NonFinite clear_non_finite(T* actual, T* expected, Index count, bool equal_nan, Integer* marks, bool& in_expected) {
        const V infinity = all(Limits::infinity());
        const M strict = M{} - !equal_nan;
        M both_nan = {}, nan = {}, infinite = {}, only_expected = {}, expected_finite = ~M{};
        for (Index i = 0; i < count; i += kLanes) {
            const V a = load<V>(actual + i), e = load<V>(expected + i);
            const M a_finite = size(a) < infinity, e_finite = size(e) < infinity, a_nan = a != a, e_nan = e != e;
            const M kinds[] = {a_nan & e_nan & strict, a_nan & ~e_nan, ~a_finite & ~a_nan & (a != e), a_finite & ~e_finite};
            both_nan -= kinds[0];
            nan -= kinds[1];
            infinite -= kinds[2];
            only_expected -= kinds[3];
            expected_finite &= e_finite;
            store(marks + i, (kinds[0] | kinds[1] | kinds[2] | kinds[3]) & kNonFinite);
            store(actual + i, keep(a_finite & e_finite, a));
            store(expected + i, keep(a_finite & e_finite, e));
        }
        in_expected = some(~expected_finite);
        return {total(both_nan), total(nan), total(infinite), total(only_expected)};
    }

    // errors[i] = actual - expected for a mismatch, and 0 for a close pair. Whether there is a mismatch.
    bool judge(const T* actual, const T* expected, Index count, const Tolerance& tolerance, T* errors) const {
        M found = {};
        const auto sort = [&, low = all(atol_low), high = all(atol_high), low_slope = all(rtol_low),
                           high_slope = all(rtol_high)](Index i, V& kept) __attribute__((always_inline)) {
            const V signed_e = load<V>(expected + i), gap = load<V>(actual + i) - signed_e;
            const V e = size(signed_e), error = size(gap);
            const M far = error > high + high_slope * e;
            kept = keep(far, gap);
            found |= far;
            return ~far & (error > vmax(low + low_slope * e, V{}));
        };
        M undecided = {};
        V kept;
        for (Index i = 0; i < count; i += kLanes) {
            undecided |= sort(i, kept);
            store(errors + i, kept);
        }
        bool mismatch = some(found);
        if (!some(undecided)) return mismatch;
        for (Index i = 0; i < count; i += kLanes) {
            const M open = sort(i, kept);
            if (!some(open)) continue;
            for (Index j = i; j < i + kLanes; ++j)
                if (open[j - i] && !tolerance.admits({actual[j]}, {expected[j]})) {
                    errors[j] = actual[j] - expected[j];
                    mismatch = true;
                }
        }
        return mismatch;
    }

    T needed_atol(T error, T expected) const { return std::abs(error) - rtol_low * std::abs(expected); }

    // Adds the mismatches of `judge` to a tally and writes their marks. Gives the largest needed_atol.
    T measure(const T* actual, const T* expected, const T* errors, Index count, Integer* marks, Tally& tally) const {
        // Always 32 bytes of partial sums, so that each instruction set gives the same bits.
        constexpr Index kParts = 32 / kVectorBytes;
        V sums[kParts] = {}, atol = {}, rtol = {};
        M above = {}, smaller = {};
        const V slope = all(rtol_low), given = all(atol_given);
        for (Index i = 0; i < count; i += kParts * kLanes)
            for (Index part = 0; part < kParts; ++part) {
                const Index at = i + part * kLanes;
                const V gap = load<V>(errors + at), error = size(gap), e = size(load<V>(expected + at));
                sums[part] += gap;
                above -= gap > 0;
                smaller -= (size(load<V>(actual + at)) < e) & (gap != 0);
                atol = vmax(error - slope * e, atol);
                rtol = vmax((error - given) / e, rtol);
            }
        for (const V& sum : sums)
            for (Index lane = 0; lane < kLanes; ++lane) tally.sum += sum[lane];
        tally.above += total(above);
        tally.smaller += total(smaller);
        tally.needed_rtol = std::max<double>(tally.needed_rtol, greatest(rtol));

        const V one = all(T(1 / ulps_per_ratio)), most = one * T(1 << (kTopMark - 1));
        const V low = all(inverse_low), high = all(inverse_high);
        const M origin = bits(one) - (Integer(2) << kFraction) + 1;
        using Unsigned = Vector<std::make_unsigned_t<Integer>>;
        for (Index i = 0; i < count; i += kLanes) {
            const V error = size(load<V>(errors + i));
            const V ratio = error * vmax(vmin(inverse_binade(load<V>(expected + i)), high), low);
            const M mark = bit_cast<M>(bit_cast<Unsigned>(bits(vmin(vmax(ratio, one), most)) - origin) >> kFraction);
            store(marks + i, mark & (error != 0));
        }
        return greatest(atol);
    }
};

// Adds a tile's marks to the histogram. `count` is a multiple of kPad.
inline void count_marks(const Mark* marks, Index count, Tally& tally) {
    using Marks = Vector<Mark>;
    static_assert(kTile / kVectorBytes < 256, "a lane counts in one byte");
    using Counts = Vector<std::uint8_t>;
    constexpr int kBins = kBinTops.size();
    Counts beyond[kBins + 1] = {};
    for (Index i = 0; i < count; i += kVectorBytes) {
        const Marks some = load<Marks>(marks + i);
        beyond[0] -= bit_cast<Counts>(some > 0);
        for (int bin = 0; bin < kBins; ++bin) beyond[bin + 1] -= bit_cast<Counts>(some > kBinTops[bin]);
    }
    for (int bin = 0; bin < kBins; ++bin) {
        const auto lanes = bit_cast<std::array<std::uint8_t, kVectorBytes>>(beyond[bin] - beyond[bin + 1]);
        std::uint16_t sum = 0;
        for (const auto lane : lanes) sum += lane;
        tally.histogram[bin] += sum;
    }
}

}  // namespace ulprit::comparison
