// Compares two arrays under a fixed tolerance, in one pass that also gathers what explains a failure.
#include <memory>
#include <mutex>
#include <utility>

#include "compare_loops.hpp"

using namespace ulprit;
using namespace ulprit::comparison;

namespace {

// Elements in a chunk: about 60 us of work, the cost of starting a thread.
constexpr Index kChunk = 1 << 18;
// Together these bound the memory for tallies and threads; fewer threads already fill the memory bus.
constexpr Index kMostChunks = 256, kMostThreads = 16;

// Works through the panels of one chunk.
template <class T>
class Worker {
    using L = Loops<T>;
    using Scan = typename L::Scan;

   public:
    Tally tally;
    Places places;

    Worker(const Operand& actual, const Operand& expected, const Layout& layout, const Rule& rule)
        : actual_(actual), expected_(expected), layout_(layout), rule_(rule), loops_(rule) {}

    void run(Index from, Index to) {
        const bool complex = actual_.complex() || expected_.complex();
        const std::unique_ptr<T[]> turned(layout_.turned ? new T[layout_.panel_rows * layout_.panel_columns] : nullptr);
        for (Index number = from; number < to; ++number) {
            const Tile panel = layout_.panel(number);
            if (turned && !complex)
                decode_turned(expected_.codec, panel.patch[1], panel.rows, panel.columns, turned.get());
            const Index height = turned ? kTile / panel.columns : panel.rows;
            for (Index row = 0; row < panel.rows; row += height) {
                const Tile tile = panel.band(row, std::min(height, panel.rows - row));
                const Patch& next = tile.patch[0];
                if (turned && next.stride == actual_.codec.width && row + 2 * height <= panel.rows)
                    prefetch_runs(next.data + height * next.row_stride, next.row_stride, height,
                                  tile.columns * next.stride);
                const bool done =
                    complex ? complex_close(tile) : by_vectors(tile, turned ? &turned[row * panel.columns] : nullptr);
                if (!done) by_elements(tile);
            }
        }
    }

   private:
    // Calls loop(reader, run) on the stored bits themselves if both sides are dense and of one common float
    // format, and else on their decoded values.
    template <class Loop>
    auto read(const Tile& tile, const Loop& loop) {
        const Kind kind = actual_.codec.kind;
        if (!decoded_ && !turned_ && kind == expected_.codec.kind &&
            actual_.dense(tile.patch[0], tile.rows, tile.columns) &&
            expected_.dense(tile.patch[1], tile.rows, tile.columns)) {
            const Run stored = {tile.patch[0].data, tile.patch[1].data, tile.size()};
            if constexpr (std::is_same_v<T, float>) {
                if (kind == Kind::BFloat16) return loop(typename L::BFloat16{}, stored);
                if (kind == Kind::Float16) return loop(typename L::Float16{}, stored);
            }
            if (kind == (sizeof(T) == 4 ? Kind::Float32 : Kind::Float64)) return loop(typename L::Plain{}, stored);
        }
        decode(tile);
        return loop(typename L::Plain{}, Run{reinterpret_cast<char*>(a_), reinterpret_cast<char*>(e_), padded(tile)});
    }

    static Index padded(const Tile& tile) { return ceil_div(tile.size(), kPad) * kPad; }

    void decode(const Tile& tile) {
        if (std::exchange(decoded_, true)) return;
        actual_.decode(tile.patch[0], tile.rows, tile.columns, a_);
        if (turned_)
            std::copy_n(turned_, tile.size(), e_);
        else
            expected_.decode(tile.patch[1], tile.rows, tile.columns, e_);
        for (T* values : {a_, e_}) std::fill(values + tile.size(), values + padded(tile), T(0));
    }

    // False, with nothing tallied, if the tile holds values that T cannot subtract.
    bool by_vectors(const Tile& tile, const T* turned) {
        decoded_ = false;
        turned_ = turned;
        // After two tiles with mismatches a third is likely, and explaining it at once saves a scan.
        bool explained = streak_ >= 2;
        Scan scan = explained ? scan_tile<true>(tile) : scan_tile<false>(tile);
        NonFinite non_finite;
        bool expected_non_finite = false;
        if (!(scan.max_abs < L::kHuge)) {
            decode(tile);
            non_finite = L::clear_non_finite(a_, e_, padded(tile), rule_.equal_nan, wide_marks_, expected_non_finite);
            scan = scan_tile<false>(tile);
            explained = false;
            if (!(scan.max_abs < L::kHuge)) return false;
        }
        const double reach = (double(scan.largest) + scan.max_abs) * (1 + L::kMargin);  // of |actual|
        if ((actual_.long_integers() || expected_.long_integers()) && reach >= 0x1p52) return false;

        tally.flushed += scan.flushed;
        tally.largest = expected_non_finite ? kInfinity : std::max<double>(tally.largest, scan.largest);
        take_real_maxima(tile, scan);
        if (non_finite.total()) {
            narrow_marks(tile);
            if (tally.first_non_finite < 0)
                tally.first_non_finite = tile.position_of(std::find(marks_, marks_ + tile.size(), kNonFinite) - marks_);
            tally.non_finite.add(non_finite);
            places.note(layout_, tile, marks_);
        }
        streak_ = scan.close ? 0 : streak_ + 1;
        if (!scan.close)
            explain(tile, explained ? scan : scan_tile<true>(tile), reach >= std::min(rule_.highest, -rule_.lowest));
        return true;
    }

    template <bool kExplain>
    Scan scan_tile(const Tile& tile) {
        return read(tile, [&](auto reader, const Run& run) {
            return loops_.template scan<kExplain>(reader, run, wide_marks_);
        });
    }

    void narrow_marks(const Tile& tile) {
        std::fill(wide_marks_ + tile.size(), wide_marks_ + padded(tile), 0);
        L::narrow(wide_marks_, padded(tile), marks_);
    }

    // Tallies the finite mismatches of a tile that may have some.
    void explain(const Tile& tile, const Scan& scan, bool may_saturate) {
        tally.sum += scan.sum;
        tally.smaller += scan.smaller;
        tally.needed_rtol = std::max<double>(tally.needed_rtol, scan.needed_rtol);
        narrow_marks(tile);
        const double& bar = tally.worst.back().needed_atol;
        if (scan.needed_atol > bar) {
            decode(tile);
            loops_.each_beyond(a_, e_, padded(tile), bar, [&](Index i, double needed) {
                if (marks_[i]) tally.offer({needed, tile.position_of(i)});
            });
        }
        if (may_saturate) count_saturated(tile);
        if (scan.undecided) {
            decode(tile);
            loops_.each_undecided(a_, e_, padded(tile), [&](Index i) {
                if (!rule_.tolerance.admits({a_[i]}, {e_[i]}))
                    marks_[i] = mismatch({a_[i]}, {e_[i]}, tile.position_of(i));
            });
        }
        if (count_marks(marks_, padded(tile), tally)) places.note(layout_, tile, marks_);
    }

    void take_real_maxima(const Tile& tile, const Scan& scan) {
        // Integers that fit subtract exactly, and so do floats of one format within half a binade (Sterbenz).
        const bool exact = !rule_.precision || (scan.max_ratio < 1 && actual_.codec.kind == expected_.codec.kind);
        double max_abs = scan.max_abs;
        if (sizeof(T) == 4 && !exact && max_abs && scan.max_abs >= T(tally.max_abs))
            max_abs += read(tile, [&](auto reader, const Run& run) { return L::lost(reader, run, scan.max_abs); });
        tally.max_abs = std::max(tally.max_abs, max_abs);
        const bool overflowed = std::isinf(scan.max_ratio);
        tally.max_ulp =
            std::max(tally.max_ulp, overflowed ? wide_max_ulp(tile) : scan.max_ratio * loops_.ulps_per_ratio);
    }

    ULPRIT_LOOP double wide_max_ulp(const Tile& tile) {
        decode(tile);
        std::int64_t most = 0;  // as an integer, which the compiler may take the maximum of in any order
        const double smallest = rule_.smallest_normal;
        for (Index i = 0, size = tile.size(); i < size; ++i) {
            const double binade = bit_cast<double>(bit_cast<std::int64_t>(double(e_[i])) & Lanes<double>::kExponent);
            most = std::max(most, bit_cast<std::int64_t>(std::abs(double(a_[i]) - e_[i]) / vmax(binade, smallest)));
        }
        return bit_cast<double>(most) * (2 * loops_.ulps_per_ratio);
    }

    ULPRIT_LOOP void count_saturated(const Tile& tile) {
        decode(tile);
        const T lowest = T(rule_.lowest), highest = T(rule_.highest);
        int count = 0;
        for (Index i = 0, size = tile.size(); i < size; ++i)
            count += (marks_[i] != 0) & ((a_[i] == lowest) | (a_[i] == highest));
        tally.saturated += count;
    }

    // Tallies a tile of complex numbers if it is surely close.
    bool complex_close(const Tile& tile) {
        if constexpr (std::is_same_v<T, double>) {
            if (!actual_.complex() || !expected_.complex()) return false;
            imaginary_.resize(2 * kTile);
            T* parts[2][2] = {{a_, &imaginary_[0]}, {e_, &imaginary_[kTile]}};
            for (int side : {0, 1}) {
                const Operand& operand = side ? expected_ : actual_;
                for (int part : {0, 1}) {
                    Patch patch = tile.patch[side];
                    patch.data += part * operand.buffer.stride(operand.ndim());
                    operand.decode(patch, tile.rows, tile.columns, parts[side][part]);
                    std::fill(parts[side][part] + tile.size(), parts[side][part] + padded(tile), 0);
                }
            }
            const Scan scan = loops_.scan_complex(parts[0][0], parts[0][1], parts[1][0], parts[1][1], padded(tile));
            if (!scan.close) return false;
            tally.flushed += scan.flushed;
            tally.largest = std::max(tally.largest, scan.largest);
            tally.max_abs = std::max(tally.max_abs, scan.max_abs);
            tally.max_ulp = std::max(tally.max_ulp, scan.max_ratio * loops_.ulps_per_ratio);
            return true;
        }
        return false;
    }

    // For complex mismatches, integers beyond 2^52, and differences near overflow.
    ULPRIT_LOOP void by_elements(const Tile& tile) {
        const Patch &left = tile.patch[0], &right = tile.patch[1];
        Mark any_mark = 0, *mark = marks_;
        for (Index row = 0; row < tile.rows; ++row)
            for (Index column = 0; column < tile.columns; ++column) {
                const Number a = actual_.read(left.data + row * left.row_stride, left.stride, column);
                const Number e = expected_.read(right.data + row * right.row_stride, right.stride, column);
                any_mark |= * mark++ = element(a, e, tile.position + row * tile.row_step + column * tile.step);
            }
        if (!any_mark) return;
        std::fill(mark, marks_ + padded(tile), 0);
        count_marks(marks_, padded(tile), tally);
        places.note(layout_, tile, marks_);
    }

    Mark element(const Number& a, const Number& e, Index position) {
        if (!a.finite() || !e.finite()) {
            if (!e.finite()) tally.largest = kInfinity;
            if (a == e || (rule_.equal_nan && a.nan() && e.nan())) return 0;
            NonFinite& counts = tally.non_finite;
            ++(a.nan() ? (e.nan() ? counts.both_nan : counts.nan) : a.finite() ? counts.expected : counts.infinite);
            if (tally.first_non_finite < 0) tally.first_non_finite = position;
            return kNonFinite;
        }
        const double size = e.size();
        tally.largest = std::max(tally.largest, size);
        if (a == e) return 0;
        const double error = distance(a, e);
        tally.max_abs = std::max(tally.max_abs, error);
        tally.max_ulp = std::max(tally.max_ulp, rule_.ulps(error, size));
        tally.flushed += a == Number{};
        return rule_.tolerance.admits(a, e) ? 0 : mismatch(a, e, position);
    }

    // Tallies one finite mismatch, as Loops::measure does many.
    Mark mismatch(const Number& a, const Number& e, Index position) {
        const double size = e.size(), error = distance(a, e), ulps = rule_.ulps(error, size);
        const double gap = real_difference(a, e), low = 1 - Loops<double>::kMargin;
        tally.sum += gap;
        tally.smaller += a.real == e.real && a.imaginary == e.imaginary ? (gap < 0) == (e.real > 0) : a.size() < size;
        for (const double part : {a.real, a.imaginary})
            if (part == rule_.lowest || part == rule_.highest) {
                ++tally.saturated;
                break;
            }
        const double allowed = size ? rule_.tolerance.rtol * low * size : 0;
        tally.offer({std::isfinite(allowed) ? error - allowed : error, position});
        tally.needed_rtol =
            vmax(std::isfinite(size) ? (error - rule_.tolerance.atol * low) / size : kInfinity, tally.needed_rtol);
        const auto steps =
            bit_cast<std::int64_t>(vmin(std::max(ulps, 1.0), 0x1p126)) - bit_cast<std::int64_t>(0.25) - 1;
        return Mark(steps >> 52);
    }

    const Operand &actual_, &expected_;
    const Layout& layout_;
    const Rule& rule_;
    const L loops_;
    Index streak_ = 0;
    // Of the tile in hand: whether a_ and e_ hold its values, and where the expected ones are if turned.
    bool decoded_ = false;
    const T* turned_ = nullptr;
    std::vector<T> imaginary_;
    alignas(64) T a_[kTile], e_[kTile];
    alignas(64) typename L::Integer wide_marks_[kTile];
    alignas(64) Mark marks_[kTile];
};

template <class T>
void walk(const Operand& actual, const Operand& expected, const Layout& layout, const Rule& rule, Tally& tally,
          Places& places) {
    if (layout.size <= kChunk) {
        Worker<T> worker(actual, expected, layout, rule);
        worker.run(0, layout.panels);
        tally = worker.tally;
        return places.add(std::move(worker.places));
    }
    const Index each = ceil_div(layout.panels, std::min(ceil_div(layout.size, kChunk), kMostChunks));
    std::vector<Tally> tallies(ceil_div(layout.panels, each));
    const Index chunks = tallies.size();
    std::mutex lock;
    WithoutGil released;
    parallel_for(chunks, std::max<Index>(2, chunks / kMostThreads), [&](Index chunk) {
        Worker<T> worker(actual, expected, layout, rule);
        worker.run(chunk * each, std::min(layout.panels, (chunk + 1) * each));
        tallies[chunk] = worker.tally;
        const std::lock_guard<std::mutex> held(lock);  // a union is the same in any order
        places.add(std::move(worker.places));
    });
    for (const Tally& part : tallies) tally.add(part);
}

PyObject* made(PyObject* object) {
    if (!object) throw PythonError{};
    return object;
}

using Owned = std::unique_ptr<PyObject, decltype(&Py_DecRef)>;

template <class Make>
Owned tuple_of(Index count, const Make& make) {
    Owned tuple(made(PyTuple_New(count)), Py_DecRef);
    for (Index i = 0; i < count; ++i) PyTuple_SetItem(tuple.get(), i, made(make(i)));
    return tuple;
}

// (first, last, a byte of 0 or 1 for each folded index)
PyObject* to_python(Hits hits) {
    for (Mark& hit : hits.folded) hit = hit != 0;
    const char* data = hits.folded.empty() ? "" : reinterpret_cast<const char*>(hits.folded.data());
    return Py_BuildValue("nny#", hits.first, hits.last, data, Index(hits.folded.size()));
}

// (position, actual, expected), each number as (real, rest, imaginary)
PyObject* to_python(Index position, const Operand& actual, const Operand& expected) {
    const Number a = actual.at(position), e = expected.at(position);
    return Py_BuildValue("n(ddd)(ddd)", position, a.real, a.rest, a.imaginary, e.real, e.rest, e.imaginary);
}

// In the order of `Details` in ulprit/_compare/failure.py.
PyObject* details(const Operand& actual, const Operand& expected, const Layout& layout, const Tally& tally,
                  const Places& places) {
    const Index found =
        std::count_if(tally.worst.begin(), tally.worst.end(), [](auto one) { return one.position >= 0; });
    const auto worst = tuple_of(found, [&](Index i) { return to_python(tally.worst[i].position, actual, expected); });
    const auto first = tuple_of(tally.first_non_finite >= 0,
                                [&](Index) { return to_python(tally.first_non_finite, actual, expected); });
    const auto histogram =
        tuple_of(kBinStarts.size(), [&](Index bin) { return PyLong_FromSsize_t(tally.histogram[bin]); });
    const auto hits = tuple_of(actual.ndim() + 1, [&](Index axis) {
        return to_python(axis < actual.ndim() ? places.along(layout, actual, axis) : places.hits.back());
    });
    const NonFinite& counts = tally.non_finite;
    // Both needs are rounded; this much more is sure to be enough.
    const double spare = 1 + Loops<float>::kMargin;
    return Py_BuildValue("OOOO(nnnn)nnddd", worst.get(), first.get(), histogram.get(), hits.get(), counts.both_nan,
                         counts.nan, counts.infinite, counts.expected, tally.saturated, tally.smaller, tally.sum,
                         std::max(tally.worst[0].needed_atol, 0.0) * spare, tally.needed_rtol * spare);
}

}  // namespace

// compare(actual, expected, plan, atol, rtol, equal_nan) -> (size, max_abs, max_ulp, flushed, largest, details or None)
// plan: (codec, form, codec, form, precision, smallest normal, lowest, highest); see Rule.
ULPRIT_FUNCTION(compare) {
    PyObject *bits[2], *codecs[2];
    int forms[2], equal_nan;
    Rule rule;
    parse(args, "OO(OiOiiddd)ddp", &bits[0], &bits[1], &codecs[0], &forms[0], &codecs[1], &forms[1], &rule.precision,
          &rule.smallest_normal, &rule.lowest, &rule.highest, &rule.tolerance.atol, &rule.tolerance.rtol, &equal_nan);
    rule.equal_nan = equal_nan;
    const KeepSubnormals guard;
    require(rule.tolerance.atol >= 0 && rule.tolerance.rtol >= 0, "a tolerance is negative or NaN");
    require(rule.precision >= 0 && rule.precision <= 53, "the precision is out of range");
    require(rule.smallest_normal > 0 && rule.smallest_normal <= 1, "the smallest normal is out of range");
    const Operand actual(bits[0], codecs[0], forms[0]), expected(bits[1], codecs[1], forms[1]);
    const Layout layout(actual, expected);
    Tally tally;
    Places places;
    if (layout.size) {
        const bool narrow =
            actual.fits_float() && expected.fits_float() && rule.smallest_normal >= Loops<float>::Limits::min();
        (narrow ? walk<float> : walk<double>)(actual, expected, layout, rule, tally, places);
    }
    PyObject* more = places.hits.empty() ? Py_NewRef(Py_None) : made(details(actual, expected, layout, tally, places));
    return Py_BuildValue("nddndN", layout.size, tally.max_abs, tally.max_ulp, tally.flushed, tally.largest, more);
}
