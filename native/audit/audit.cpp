// The two passes that the audit makes over an op's result: what range it has, and how far it is from float64's.
#include <cfloat>

#include "common/decode.hpp"
#include "common/grid.hpp"

using namespace ulprit;

namespace {

constexpr Index kBlock = 1024;
// These loops take a few microseconds a chunk, and share the cores with PyTorch's own threads.
constexpr Index kChunksForThread = 64;

struct Census {
    Index nans = 0, above = 0, below = 0, zeros = 0, lost[2] = {};
    float largest = 0;
};

// Float64 values keep their class: finite stays finite, and nonzero stays nonzero.
void narrow(const Codec& codec, const char* from, Index count, float* to) {
    if (codec.kind != Kind::Float64) return codec.decode(from, codec.width, count, to);
    for (Index i = 0; i < count; ++i) {
        const double x = codec.element<double>(from + 8 * i), size = std::fabs(x);
        to[i] = float(x == 0 || !std::isfinite(x) ? x : std::copysign(std::clamp<double>(size, FLT_MIN, FLT_MAX), x));
    }
}

Census count_chunk(const Codec& codec, const char* from, Index n, float floor, const float* small) {
    I32x8 nans{}, above{}, below{}, zeros{}, first{}, second{};
    F32x8 largest{};
    Index padding = 0;
    float block[kBlock];
    for (Index start = 0; start < n; start += kBlock) {
        Index count = std::min(kBlock, n - start);
        narrow(codec, from + start * codec.width, count, block);
        for (; count % 8; ++padding) block[count++] = 0;
        for (Index i = 0; i < count; i += 8) {
            const F32x8 x = load<F32x8>(block + i), size = abs(x);
            nans -= x != x, above -= x == INFINITY, below -= x == -INFINITY, zeros -= x == 0;
            first -= size <= small[0], second -= size <= small[1];
            largest = vmax(bit_cast<F32x8>(bit_cast<I32x8>(size) & (x > floor) & (size < INFINITY)), largest);
        }
    }
    Census census;
    census.zeros = -padding;
    for (int lane = 0; lane < 8; ++lane) {
        census.nans += nans[lane], census.above += above[lane], census.below += below[lane];
        census.zeros += zeros[lane];
        census.lost[0] += first[lane] - zeros[lane], census.lost[1] += second[lane] - zeros[lane];
        census.largest = std::max(census.largest, largest[lane]);
    }
    return census;
}

struct Rule {
    Grid grid;
    double top;       // a truth this large may be stored as an infinity, or saturated
    double relative;  // the share of a value that rounding it twice adds to half an ULP
    double normal;    // a zero in place of a smaller nonzero value is an underflow
};

struct Screening {
    double lost = 0, mass = 0;
    Index misrounded = 0, beyond = 0, nonzero = 0, flushed = 0;
};

Screening screen_chunk(const Codec& codec, const char* from, const double* truth, Index n, const Rule rule) {
    const double saturated = rule.top - rule.grid.ulp(splat(rule.top))[0];
    Screening found;
    I64x4 misrounded{}, nonzero{}, flushed{};
    F64x4 lost{}, mass{};
    double block[kBlock];
    for (Index start = 0; start < n; start += kBlock) {
        const Index count = std::min(kBlock, n - start);
        codec.decode(from + start * codec.width, codec.width, count, block);
        for (Index i = 0; i < count; i += 4) {
            const F64x4 got = load_some(block + i, count - i), exact = load_some(truth + start + i, count - i);
            const F64x4 size = abs(exact);
            // Below a power of two the ULP is half as large, so the smaller of the two values decides.
            const F64x4 allowed = rule.grid.ulp(vmin(abs(got), size)) * 0.5 + size * rule.relative;
            const I64x4 counts = (size > 0) & (size < kInfinity), gone = counts & (got == 0) & (size < rule.normal);
            nonzero -= counts, flushed -= gone;
            mass += keep(counts, size), lost += keep(gone, size);
            const I64x4 ordinary = size < rule.top;
            misrounded -= ordinary & ~(abs(got - exact) <= allowed);
            if (!any(~ordinary)) continue;
            for (int lane = 0; lane < 4; ++lane) {
                const double g = got[lane], e = exact[lane];
                if (ordinary[lane] || g == e || (g != g && e != e)) continue;
                // A format with no infinity gives its largest value or NaN.
                const bool off_scale = e == e && !(std::fabs(g) < saturated) && !(g * e < 0) && (g == g || codec.width == 1);
                found.beyond += off_scale && std::isfinite(e) && !(std::fabs(g - e) <= allowed[lane]);
                found.misrounded += !off_scale || (std::isfinite(g) && codec.width > 1);
            }
        }
    }
    found.lost = total(lost), found.mass = total(mass);
    for (int lane = 0; lane < 4; ++lane)
        found.misrounded += misrounded[lane], found.nonzero += nonzero[lane], found.flushed += flushed[lane];
    return found;
}

}  // namespace

// census(bits, codec, floor, small, smaller) -> the counts of NaN, +inf, -inf and zeros; the counts of
// nonzero values no larger than `small` and `smaller`; the largest finite size among values above `floor`.
ULPRIT_FUNCTION(census) {
    PyObject *bits_object, *codec_object;
    float floor, small[2];
    parse(args, "OOfff", &bits_object, &codec_object, &floor, small, small + 1);
    const Buffer bits(bits_object);
    const Codec codec(codec_object, bits);
    require(bits.contiguous(), "an array is not contiguous");
    const Index size = bits.size();
    std::vector<Census> parts(ceil_div(size, kChunk));
    {
        WithoutGil released;
        parallel_for(Index(parts.size()), kChunksForThread, [&](Index chunk) {
            const Index start = chunk * kChunk, count = std::min(kChunk, size - start);
            parts[chunk] = count_chunk(codec, bits.data() + start * codec.width, count, floor, small);
        });
    }
    Census all;
    for (const Census& part : parts) {
        all.nans += part.nans, all.above += part.above, all.below += part.below, all.zeros += part.zeros;
        all.lost[0] += part.lost[0], all.lost[1] += part.lost[1];
        all.largest = std::max(all.largest, part.largest);
    }
    return Py_BuildValue("nnnnnnd", all.nans, all.above, all.below, all.zeros, all.lost[0], all.lost[1],
                         double(all.largest));
}

// screen(bits, codec, truth, eps, gap, top, relative, normal) -> how many elements are not the truth rounded to
// nearest; how many finite truths are out of range; how many are not zero, and how many of those became zero; the
// summed sizes of the last two groups.
ULPRIT_FUNCTION(screen) {
    PyObject *bits_object, *codec_object, *truth_object;
    Rule rule;
    parse(args, "OOOddddd", &bits_object, &codec_object, &truth_object, &rule.grid.eps, &rule.grid.gap, &rule.top,
          &rule.relative, &rule.normal);
    const Buffer bits(bits_object), truth(truth_object);
    const Codec codec(codec_object, bits);
    require(bits.contiguous(), "an array is not contiguous");
    const Index size = bits.size();
    const double* exact = truth.dense<double>(size);
    std::vector<Screening> parts(ceil_div(size, kChunk));
    {
        WithoutGil released;
        parallel_for(Index(parts.size()), kChunksForThread, [&](Index chunk) {
            const Index start = chunk * kChunk, count = std::min(kChunk, size - start);
            parts[chunk] = screen_chunk(codec, bits.data() + start * codec.width, exact + start, count, rule);
        });
    }
    Screening all;
    for (const Screening& part : parts) {
        all.misrounded += part.misrounded, all.beyond += part.beyond;
        all.nonzero += part.nonzero, all.flushed += part.flushed;
        all.mass += part.mass, all.lost += part.lost;
    }
    return Py_BuildValue("nnnndd", all.misrounded, all.beyond, all.nonzero, all.flushed, all.mass, all.lost);
}
