// The pass of `ulprit diff`. Neither side is the reference, so the rule is symmetric; and it counts against
// two bounds at once, because a floor that is only estimated leaves a band in which nothing is known.
#include <cmath>
#include <limits>

#include "common/binding.hpp"
#include "common/decode.hpp"
#include "common/parallel.hpp"

using namespace ulprit;

namespace {

// Decoded blocks of both sides stay in the L1 cache.
constexpr Index kBlock = 1024, kChunk = 256 * kBlock;
// The hardware's prefetcher stops at the end of each page.
constexpr Index kAhead = 2048;

// Allows max(atol + rtol * size, least).
struct Bound {
    double rtol, atol, least;
};

struct Tally {
    Index differing = 0, outside = 0, far = 0, special = 0, worst = -1;
    double ratio = -1, max_abs = 0;

    void merge(const Tally& later) {
        differing += later.differing, outside += later.outside, far += later.far, special += later.special;
        max_abs = std::max(max_abs, later.max_abs);
        if (later.ratio > ratio) ratio = later.ratio, worst = later.worst;
    }
};

template <class T, class V>
struct Pass {
    static constexpr Index kLanes = sizeof(V) / sizeof(T);
    static constexpr T kMax = std::numeric_limits<T>::max();
    Bound near, far;
    double known;  // the worst ratio of the pieces before this one

    static ULPRIT_INLINE V allowed(const Bound& bound, V size) {
        return vmax(splat(T(bound.atol)) + splat(T(bound.rtol)) * size, splat(T(bound.least)));
    }

    // `count` is a multiple of the lanes. Two NaNs are equal; any other pair with a NaN or infinity is special.
    template <bool kSlack>
    void block(const T* a, const T* b, const T* slack, Index count, Index offset, Tally& tally) const {
        using Mask = decltype(V{} < V{});
        Mask differing{}, outside{}, beyond{}, special{};
        V largest{}, record = splat(T(tally.ratio));
        for (Index i = 0; i < count; i += kLanes) {
            const V x = load<V>(a + i), y = load<V>(b + i), size = vmax(abs(x), abs(y));
            Mask differs = (x != y) & ((x == x) | (y == y));
            const Mask finite = (abs(x) <= kMax) & (abs(y) <= kMax), odd = differs & ~finite;
            const V gap = bit_cast<V>(bit_cast<Mask>(abs(x - y)) & finite);
            V excess = gap;
            if constexpr (kSlack) {  // numbers that agree to their printed digits do not differ
                excess = vmax(gap - load<V>(slack + i), V{});
                differs = odd | (excess > 0);
            }
            const V limit = allowed(near, size);
            differing -= differs, special -= odd;
            outside -= excess > limit, beyond -= excess > allowed(far, size);
            largest = vmax(gap, largest);
            if (__builtin_expect(any(differs & (odd | (excess > record * limit) | (record < 0))), 0)) {
                for (Index lane = 0; lane < kLanes; ++lane) {
                    // With no allowance at all the largest difference is the worst, and a special value is worse.
                    const double over = limit[lane] > 0 ? excess[lane] / limit[lane] : excess[lane];
                    const double ratio = odd[lane] ? INFINITY : std::min<double>(over, kMax);
                    if (differs[lane] && ratio > tally.ratio) tally.ratio = ratio, tally.worst = offset + i + lane;
                }
                record = splat(T(tally.ratio));
            }
        }
        for (Index lane = 0; lane < kLanes; ++lane) {
            tally.differing += differing[lane], tally.special += special[lane];
            tally.outside += outside[lane] + special[lane], tally.far += beyond[lane] + special[lane];
            tally.max_abs = std::max<double>(tally.max_abs, largest[lane]);
        }
    }

    // The usual block, read where it lies. False, with nothing tallied, if it needs `block`: it holds a special
    // value, or a difference that is the worst so far, or the first one outside the bound.
    template <V (*read)(const void*), Index kWidth, bool kCount>
    bool quick(const void* a, const void* b, Index count, Tally& tally) const {
        using Mask = decltype(V{} < V{});
        const Bound inner = near, outer = far;
        Mask differing{}, outside{}, beyond{}, top{};  // as an integer, NaN is larger than any gap
        V ratio{};
        for (Index i = 0; i < count * kWidth; i += kLanes * kWidth) {
            const char *from_a = static_cast<const char*>(a) + i, *from_b = static_cast<const char*>(b) + i;
            __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(from_a) + kAhead));
            __builtin_prefetch(reinterpret_cast<const void*>(std::uintptr_t(from_b) + kAhead));
            const V x = read(from_a), y = read(from_b), size = vmax(abs(x), abs(y));
            const Mask differs = x != y;
            const V gap = bit_cast<V>(bit_cast<Mask>(abs(x - y)) & differs), limit = allowed(inner, size);
            differing -= differs;
            top = vmax(bit_cast<Mask>(gap), top), ratio = vmax(gap / limit, ratio);
            if constexpr (kCount) outside -= gap > limit, beyond -= gap > allowed(outer, size);
        }
        const V largest = bit_cast<V>(top);
        if (any(~(largest <= kMax) | (ratio > T(tally.ratio)) | (kCount ? Mask{} : ratio >= 1))) return false;
        for (Index lane = 0; lane < kLanes; ++lane) {
            tally.differing += differing[lane], tally.outside += outside[lane], tally.far += beyond[lane];
            tally.max_abs = std::max<double>(tally.max_abs, largest[lane]);
        }
        return true;
    }

    template <V (*read)(const void*), Index kWidth>
    bool quick(const void* a, const void* b, Index count, Tally& tally) const {
        return tally.ratio >= 1 ? quick<read, kWidth, true>(a, b, count, tally)
                                : quick<read, kWidth, false>(a, b, count, tally);
    }

    bool quick_in_place(Kind kind, const char* a, const char* b, Tally& tally) const {
        if constexpr (std::is_same_v<T, float>) {
            if (kind == Kind::BFloat16) return quick<load_bfloat16, 2>(a, b, kBlock, tally);
            if (kind == Kind::Float16) return quick<load_float16, 2>(a, b, kBlock, tally);
        }
        constexpr Kind kOwn = sizeof(T) == 4 ? Kind::Float32 : Kind::Float64;
        return kind == kOwn && quick<load<V>, sizeof(T)>(a, b, kBlock, tally);
    }

    Tally chunk(const Codec& left, const char* a, const Codec& right, const char* b, const double* slack,
                Index start, Index end) const {
        Tally tally;
        tally.ratio = known;
        T x[kBlock], y[kBlock], room[kBlock];
        const bool alike = left.kind == right.kind && left.swapped == right.swapped &&
                           (left.kind != Kind::Table || !std::memcmp(left.table, right.table, sizeof left.table));
        const bool wide_integers = is_wide_integer(left) && is_wide_integer(right);
        for (; start < end; start += kBlock) {
            const Index count = std::min(kBlock, end - start), padded = ceil_div(count, kLanes) * kLanes;
            const char *from_a = a + start * left.width, *from_b = b + start * right.width;
            if (alike && !std::memcmp(from_a, from_b, count * left.width)) continue;
            if (alike && !slack && !left.swapped && count == kBlock && quick_in_place(left.kind, from_a, from_b, tally))
                continue;
            left.decode(from_a, left.width, count, x);
            right.decode(from_b, right.width, count, y);
            // Beyond 2^53, different integers can decode alike.
            for (Index i = 0; wide_integers && i < count; ++i)
                if (x[i] == y[i] &&
                    left.element<std::uint64_t>(from_a + 8 * i) != right.element<std::uint64_t>(from_b + 8 * i))
                    x[i] = 0, y[i] = 1;
            for (Index i = count; i < padded; ++i) x[i] = y[i] = room[i] = 0;
            if (slack) std::copy_n(slack + start, count, room);
            if (!slack && quick<load<V>, sizeof(T)>(x, y, padded, tally)) continue;
            slack ? block<true>(x, y, room, padded, start, tally) : block<false>(x, y, room, padded, start, tally);
        }
        return tally;
    }

    static bool is_wide_integer(const Codec& codec) { return codec.kind == Kind::Int64 || codec.kind == Kind::UInt64; }
};

}  // namespace

// tally(a, codec, b, codec, slack or None, near, far, known)
//     -> (differing, outside, far, special, worst, ratio, max_abs)
// The arrays are contiguous, and a bound is (rtol, atol, least). `worst` is -1 if no ratio exceeds `known`.
ULPRIT_FUNCTION(tally) {
    PyObject *a_object, *a_codec, *b_object, *b_codec, *slack_object;
    Bound near, far;
    double known;
    parse(args, "OOOOO(ddd)(ddd)d", &a_object, &a_codec, &b_object, &b_codec, &slack_object, &near.rtol, &near.atol,
          &near.least, &far.rtol, &far.atol, &far.least, &known);
    const Buffer a(a_object), b(b_object), room(slack_object == Py_None ? a_object : slack_object);
    const Codec left(a_codec, a), right(b_codec, b);
    require(a.contiguous() && b.contiguous(), "an array is not contiguous");
    require(a.size() == b.size(), "the arrays differ in size");
    const Index size = a.size();
    const double* slack = slack_object == Py_None ? nullptr : room.dense<double>(size);
    const auto fits_float = [](const Codec& codec) { return codec.width < 4 || codec.kind == Kind::Float32; };
    const bool narrow = !slack && fits_float(left) && fits_float(right);
    std::vector<Tally> parts(ceil_div(size, kChunk));
    {
        WithoutGil released;
        parallel_for(parts.size(), 2, [&](Index c) {
            const Index start = c * kChunk, end = std::min(size, start + kChunk);
            const auto run = [&](auto pass) { return pass.chunk(left, a.data(), right, b.data(), slack, start, end); };
            parts[c] = narrow ? run(Pass<float, F32x8>{near, far, known}) : run(Pass<double, F64x4>{near, far, known});
        });
    }
    Tally total;
    for (const Tally& part : parts) total.merge(part);
    return Py_BuildValue("nnnnndd", total.differing, total.outside, total.far, total.special, total.worst, total.ratio,
                         total.max_abs);
}
