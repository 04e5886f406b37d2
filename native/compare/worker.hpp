// Takes each tile through the loops that it needs, and tallies what they find.
#pragma once
#include <memory>
#include <utility>

#include "compare/loops.hpp"

namespace ulprit::comparison {

// What the workers of one walk tell each other. It spares them work, and changes no result.
struct Shared {
    std::atomic<float> max_abs{0};    // rounded; a tile with less cannot hold the largest error
    std::atomic<bool> failed{false};  // a brief walk has met a mismatch, and must be done again in full
};

// Works through the panels of one chunk.
template <class T>
class Worker {
    using L = Loops<T>;
    using Scan = typename L::Scan;

   public:
    Tally tally;
    Places places;

    Worker(const Operand& actual, const Operand& expected, const Layout& layout, const Rule& rule, Shared& shared)
        : actual_(actual), expected_(expected), layout_(layout), rule_(rule), loops_(rule), shared_(shared) {}

    void run(Index from, Index to) {
        const bool complex = actual_.complex() || expected_.complex();
        const std::unique_ptr<T[]> turned(layout_.turned ? new T[layout_.panel_rows * layout_.panel_columns] : nullptr);
        for (Index number = from; number < to; ++number) {
            if (rule_.brief && shared_.failed.load(std::memory_order_relaxed)) return;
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
            if (rule_.brief && !places.hits.empty()) shared_.failed = true;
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
        Scan scan = explained     ? scan_tile<Depth::Mismatches>(tile)
                    : rule_.brief ? scan_tile<Depth::Verdict>(tile)
                                  : scan_tile<Depth::Totals>(tile);
        NonFinite non_finite;
        bool expected_non_finite = false;
        if (!(scan.max_abs < L::kHuge)) {
            decode(tile);
            non_finite = L::clear_non_finite(a_, e_, padded(tile), rule_.equal_nan, wide_marks_, expected_non_finite);
            scan = scan_tile<Depth::Totals>(tile);
            explained = false;
            if (!(scan.max_abs < L::kHuge)) return false;
        }
        const double reach = (double(scan.largest) + scan.max_abs) * (1 + L::kMargin);  // of |actual|
        if ((actual_.long_integers() || expected_.long_integers()) && reach >= 0x1p52) return false;

        tally.flushed += scan.flushed;
        tally.largest = expected_non_finite ? kInfinity : std::max<double>(tally.largest, scan.largest);
        if (!rule_.brief) take_real_maxima(tile, scan);
        if (non_finite.total()) {
            narrow_marks(tile);
            if (tally.first_non_finite < 0)
                tally.first_non_finite = tile.position_of(std::find(marks_, marks_ + tile.size(), kNonFinite) - marks_);
            tally.non_finite.add(non_finite);
            places.note(layout_, tile, marks_);
        }
        streak_ = scan.close ? 0 : streak_ + 1;
        if (!scan.close)
            explain(tile, explained ? scan : scan_tile<Depth::Mismatches>(tile),
                    reach >= std::min(rule_.highest, -rule_.lowest));
        return true;
    }

    template <Depth kDepth>
    Scan scan_tile(const Tile& tile) {
        return read(
            tile, [&](auto reader, const Run& run) { return loops_.template scan<kDepth>(reader, run, wide_marks_); });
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
        // Integers that fit subtract exactly. So do floats of one format within half a binade (Sterbenz), and
        // those that differ by fewer than 2^24 of its smallest steps.
        const double step = rule_.smallest_normal / (2 * loops_.ulps_per_ratio);
        const bool near = scan.max_ratio < 1 || scan.max_abs < 0x1p24 * step;
        const bool exact =
            !rule_.precision || (near && actual_.codec.width > 1 && actual_.codec.kind == expected_.codec.kind);
        double max_abs = scan.max_abs;
        if (sizeof(T) == 4 && max_abs && max_abs >= shared_.max_abs.load(std::memory_order_relaxed)) {
            if (max_abs > shared_.max_abs) shared_.max_abs.store(float(max_abs), std::memory_order_relaxed);
            if (!exact)
                max_abs += read(tile, [&](auto reader, const Run& run) { return L::lost(reader, run, scan.max_abs); });
        }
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
    Shared& shared_;
    Index streak_ = 0;
    // Of the tile in hand: whether a_ and e_ hold its values, and where the expected ones are if turned.
    bool decoded_ = false;
    const T* turned_ = nullptr;
    std::vector<T> imaginary_;
    alignas(64) T a_[kTile], e_[kTile];
    alignas(64) typename L::Integer wide_marks_[kTile];
    alignas(64) Mark marks_[kTile];
};

}  // namespace ulprit::comparison
