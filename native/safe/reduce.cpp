// Sum, variance, minimum and maximum over any axes. They accumulate in float64, where no sum or square of float32
// values overflows or underflows. The reduced range is cut into slabs of a fixed size, which are merged in order.
#include "common/decode.hpp"
#include "common/parallel.hpp"
#include "safe/axes.hpp"
#include "safe/statistics.hpp"

using namespace ulprit;
using namespace ulprit::safe;

namespace {

constexpr Index kSlab = 1 << 15;       // elements of one output; Spread keeps 53 - 15 bits at worst
constexpr Index kSlabRows = 1 << 9;    // the same, where neighbouring outputs are reduced together
constexpr Index kTile = 1 << 12;       // outputs reduced together: rows long enough for the prefetcher
constexpr Index kBlock = 1 << 9;       // elements decoded at a time, to stay in the first-level cache
constexpr Index kStep = 32;            // elements of one output added at a time: four vectors
constexpr Index kPerThread = 1 << 19;  // elements: about 100 us of work, twice the cost of a thread

struct Eight {
    F64x4 low, high;
};

template <Kind kind>
constexpr Index kWidth = kind == Kind::Float64 ? 8 : kind == Kind::Float32 ? 4 : 2;

ULPRIT_INLINE Eight widen_all(F32x8 x) {
    return {widen(F32x4{x[0], x[1], x[2], x[3]}), widen(F32x4{x[4], x[5], x[6], x[7]})};
}

template <Kind kind>
ULPRIT_INLINE Eight read(const char* from) {
    if constexpr (kind == Kind::Float64) {
        return {load<F64x4>(from), load<F64x4>(from + 32)};
    } else if constexpr (kind == Kind::Float32) {
        return {widen(load<F32x4>(from)), widen(load<F32x4>(from + 16))};
    } else {
        return widen_all(kind == Kind::Float16 ? load_float16(from) : load_bfloat16(from));
    }
}

// `kind` is the array's own where its runs are contiguous and can be read in place (`direct`), and
// otherwise Float64, which is what the codec leaves in a buffer.
template <class Op, Kind kind>
struct Reduction {
    static constexpr int kFields = Op::kFields;
    using Lanes = F64x4[kFields];

    const char* data;
    const Codec& codec;
    const Axes &kept, &reduced;
    bool across, direct;
    double divisor;
    double* out;
    Index slab = across ? kSlabRows : kSlab, slabs = ceil_div(reduced.size, slab);
    std::vector<double> partials = std::vector<double>(slabs > 1 ? slabs * kept.size * kFields : 0);

    Index slab_size(Index s) const { return std::min(slab, reduced.size - s * slab); }

    ULPRIT_INLINE void emit(Index output, Index s, double* state) {
        Op::close(state, double(slab_size(s)));
        if (slabs == 1)
            out[output] = state[0] / divisor;
        else
            std::copy_n(state, kFields, &partials[(s * kept.size + output) * kFields]);
    }

    // `along` for the slabs [start, stop) of a BlockSum whose rows are each one run of whole steps, with the same
    // bits. The loop keeps up with memory, so any work between two rows shows in the time.
    void sum_rows(Index start, Index stop) {
        for (Index i = start, output = start / slabs, s = start % slabs; i < stop; ++i) {
            const char* from = data + kept.offset(output) + 2 * s * slab;
            Lanes lanes[4] = {};
            add_run(lanes, from, slab_size(s));
            const F64x4 total = lanes[0][0] + lanes[1][0];
            double sum = total[0] + total[1] + total[2] + total[3];
            emit(output, s, &sum);
            if (++s == slabs) s = 0, ++output;
        }
    }

    // One slab of one output, with the vectors along the reduced axis.
    void along(Index output, Index s) {
        const char* base = data + kept.offset(output);
        double buffer[kBlock], state[kFields];
        codec.decode(base + reduced.offset(s * slab), 0, 1, buffer);
        Op::start(state, buffer[0]);
        Lanes lanes[4];
        for (auto& lane : lanes) Op::start(lane, splat(buffer[0]));
        reduced.runs(s * slab, s * slab + slab_size(s), direct ? kSlab : kBlock, [&](Index offset, Index, Index count) {
            const char* from = base + offset;
            const Index whole = count & ~(kStep - 1);
            if (direct) {
                add_run(lanes, from, whole);
                codec.decode(from + whole * reduced.stride, reduced.stride, count - whole, buffer);
            } else {
                codec.decode(from, reduced.stride, count, buffer);
                add_run(lanes, reinterpret_cast<const char*>(buffer), whole);
            }
            const double* rest = direct ? buffer : buffer + whole;
            for (Index i = 0; i < count - whole; ++i) Op::add(state, rest[i]);
        });
        for (int i = 1; i < 4; ++i) Op::join(lanes[0], lanes[i]);
        for (int i = 0; i < 4; ++i) {
            double lane[kFields];
            for (int f = 0; f < kFields; ++f) lane[f] = lanes[0][f][i];
            Op::join(state, lane);
        }
        emit(output, s, state);
    }

    static ULPRIT_INLINE void add_run(Lanes (&lanes)[4], const char* from, Index count) {
        Lanes local[4];  // a copy, which the compiler can keep in registers
        for (int q = 0; q < 4; ++q)
            for (int f = 0; f < kFields; ++f) local[q][f] = lanes[q][f];
        // One stream, left to the hardware's prefetcher. On Zen 4, four streams of a few pages each take 1.5 to 1.8
        // times as long, and prefetch instructions add a quarter.
        constexpr Index kVector = 8 * kWidth<kind>;
        for (const char* const stop = from + count * kWidth<kind>; from < stop; from += 4 * kVector) {
            if constexpr (std::is_same_v<Op, BlockSum>) {
                const auto at = [&](int q) { return load_float16(from + q * kVector); };
                const Eight x = widen_all((at(0) + at(1)) + (at(2) + at(3)));
                Op::add(local[0], x.low), Op::add(local[1], x.high);
            } else {
                for (int q = 0; q < 4; ++q) {
                    const Eight x = read<kind>(from + q * kVector);
                    Op::add(local[q], x.low), Op::add(local[q], x.high);
                }
            }
        }
        for (int q = 0; q < 4; ++q)
            for (int f = 0; f < kFields; ++f) lanes[q][f] = local[q][f];
    }

    // One slab of `width` neighbouring outputs, with the vectors across them.
    void tile(const char* base, Index output, Index width, Index s) {
        Lanes lanes[kTile / 4];
        double buffer[kTile];
        const Index padded = ceil_div(width, 8) * 8, whole = direct ? width & ~Index(7) : 0;
        const Index start = s * slab, stop = start + slab_size(s);
        std::fill(buffer + width, buffer + padded, 0.0);
        codec.decode(base + reduced.offset(start), kept.stride, width, buffer);
        for (Index i = 0; i < padded; i += 4) Op::start(lanes[i / 4], load<F64x4>(buffer + i));
        for (Index r = start; r < stop; r += 4) {
            const char* rows[4];
            const int count = int(std::min<Index>(4, stop - r));
            for (int i = 0; i < count; ++i) rows[i] = base + reduced.offset(r + i);
            if (count == 4) add_rows<kind, 4>(lanes, rows, whole);
            for (int i = 0; i < count; ++i) {
                if (count < 4) add_rows<kind, 1>(lanes, rows + i, whole);
                if (whole == width) continue;
                codec.decode(rows[i] + whole * kept.stride, kept.stride, width - whole, buffer + whole);
                const char* rest = reinterpret_cast<const char*>(buffer + whole);
                add_rows<Kind::Float64, 1>(lanes + whole / 4, &rest, padded - whole);
            }
        }
        for (Index i = 0; i < width; ++i) {
            double state[kFields];
            for (int f = 0; f < kFields; ++f) state[f] = lanes[i / 4][f][i % 4];
            emit(output + i, s, state);
        }
    }

    template <Kind stored, int count>
    static ULPRIT_INLINE void add_rows(Lanes* lanes, const char* const* rows, Index width) {
        for (Index i = 0; i < width; i += 8, lanes += 2) {
            Lanes low, high;
            for (int f = 0; f < kFields; ++f) low[f] = lanes[0][f], high[f] = lanes[1][f];
            for (int r = 0; r < count; ++r) {
                const Eight x = read<stored>(rows[r] + i * kWidth<stored>);
                Op::add(low, x.low), Op::add(high, x.high);
            }
            for (int f = 0; f < kFields; ++f) lanes[0][f] = low[f], lanes[1][f] = high[f];
        }
    }

    void run() {
        const Index rows = slab_size(0);
        if (across) {
            const Index tiles = ceil_div(kept.size, kTile), elements = std::min(kTile, kept.size) * rows;
            parallel_for(tiles * slabs, ceil_div(kPerThread, elements), [&](Index chunk) {
                const Index start = chunk % tiles * kTile;
                kept.runs(start, std::min(start + kTile, kept.size), kTile,
                          [&](Index offset, Index i, Index width) { tile(data + offset, i, width, chunk / tiles); });
            });
        } else {
            // Long stretches are read fastest, and no result depends on them.
            const Index items = kept.size * slabs;
            const Index group = std::max(kPerThread / rows, ceil_div(items, 4 * thread_limit));
            parallel_for(ceil_div(items, group), 1, [&](Index chunk) {
                const Index start = chunk * group, stop = std::min(items, start + group);
                if constexpr (std::is_same_v<Op, BlockSum>)
                    if (reduced.length == reduced.size && reduced.size % kStep == 0) return sum_rows(start, stop);
                for (Index i = start; i < stop; ++i) along(i / slabs, i % slabs);
            });
        }
        if (slabs == 1) return;
        KeepSubnormals guard;
        for (Index s = 1; s < slabs; ++s)
            for (Index i = 0; i < kept.size; ++i)
                Op::merge(&partials[i * kFields], double(s * slab), &partials[(s * kept.size + i) * kFields],
                          double(slab_size(s)));
        for (Index i = 0; i < kept.size; ++i) out[i] = partials[i * kFields] / divisor;
    }
};

// Vectors go along the axis whose elements lie closer together, unless it is too short to fill them.
bool goes_across(const Axes& kept, const Axes& reduced) {
    const bool closer = kept.stride != 0 && (reduced.stride == 0 || std::abs(kept.stride) < std::abs(reduced.stride));
    const bool fills = closer ? kept.length >= 8 : reduced.length >= kStep;
    return fills ? closer : kept.length > reduced.length;
}

template <class Op>
void reduce(const char* data, const Codec& codec, const Axes& kept, const Axes& reduced, double divisor, double* out) {
    const bool across = goes_across(kept, reduced);
    const bool dense = !codec.swapped && (across ? kept : reduced).stride == codec.width;
    const auto run = [&](auto kind, bool direct) {
        Reduction<Op, kind.value>{data, codec, kept, reduced, across, direct, divisor, out}.run();
    };
    switch (dense ? codec.kind : Kind::Table) {
        case Kind::Float16: return run(std::integral_constant<Kind, Kind::Float16>{}, true);
        case Kind::BFloat16: return run(std::integral_constant<Kind, Kind::BFloat16>{}, true);
        case Kind::Float32: return run(std::integral_constant<Kind, Kind::Float32>{}, true);
        default: return run(std::integral_constant<Kind, Kind::Float64>{}, dense && codec.kind == Kind::Float64);
    }
}

void sum_in_blocks(const char* data, const Codec& codec, const Axes& kept, const Axes& reduced, double divisor,
                   double* out) {
    if (codec.kind != Kind::Float16 || codec.swapped || reduced.stride != 2 || goes_across(kept, reduced))
        return reduce<Sum>(data, codec, kept, reduced, divisor, out);
    Reduction<BlockSum, Kind::Float16>{data, codec, kept, reduced, false, true, divisor, out}.run();
}

}  // namespace

// safe_reduce(bits, codec, kept, statistic, divisor, out): reduces all but the first `kept` axes into float64.
// The statistic is "sum", "blocks" (BlockSum), "spread", "min" or "max", and is divided by `divisor`.
ULPRIT_FUNCTION(safe_reduce) {
    PyObject *bits_object, *description, *out_object;
    int kept_axes;
    const char* name;
    double divisor;
    parse(args, "OOisdO", &bits_object, &description, &kept_axes, &name, &divisor, &out_object);
    const Buffer bits(bits_object), out(out_object, true);
    const Codec codec(description, bits);
    require(kept_axes >= 0 && kept_axes <= bits.ndim(), "the array has fewer axes than are to be kept");
    require(bits.size() > 0, "the array is empty");
    const Axes kept(bits, 0, kept_axes), reduced(bits, kept_axes, bits.ndim());
    const std::string statistic = name;
    const auto function = statistic == "sum"      ? reduce<Sum>
                          : statistic == "blocks" ? sum_in_blocks
                          : statistic == "spread" ? reduce<Spread>
                          : statistic == "min"    ? reduce<Extreme<false>>
                          : statistic == "max"    ? reduce<Extreme<true>>
                                                  : nullptr;
    require(function != nullptr, "unknown statistic");
    double* values = out.dense<double>(kept.size);
    {
        WithoutGil released;
        function(bits.data(), codec, kept, reduced, divisor, values);
    }
    Py_RETURN_NONE;
}
