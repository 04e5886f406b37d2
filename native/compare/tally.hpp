// What a comparison finds: sizes and counts of the errors, and where the mismatches sit.
#pragma once
#include <array>
#include <limits>

#include "compare/layout.hpp"

namespace ulprit::comparison {

// An element's mark: 0 if it is close, kNonFinite, or else 1 + ceil(log2(its error in ULPs)), from 1 to 127.
using Mark = std::int8_t;
constexpr Mark kNonFinite = -1;
// The bins of the histogram hold the marks above these: errors above 0, 1, 2, 4, 16, 256 and 65,536 ULPs.
constexpr std::array<Mark, 7> kBinStarts = {0, 1, 2, 3, 5, 9, 17};
constexpr int kWorst = 3;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

// Mismatches in which a value is not finite.
struct NonFinite {
    Index both_nan = 0, nan = 0, infinite = 0;  // `nan` and `infinite` are of the actual value
    Index expected = 0;                         // the actual value is finite

    Index total() const { return both_nan + nan + infinite + expected; }
    void add(const NonFinite& other) {
        both_nan += other.both_nan;
        nan += other.nan;
        infinite += other.infinite;
        expected += other.expected;
    }
};

struct Tally {
    // Of all elements.
    double max_abs = 0, max_ulp = 0;
    double largest = 0;  // of |expected|; infinite if one is not finite
    Index flushed = 0;

    // Of the mismatches.
    NonFinite non_finite;
    Index first_non_finite = -1;
    std::array<Index, kBinStarts.size()> histogram = {};
    Index saturated = 0, smaller = 0;
    double sum = 0, needed_rtol = 0;
    struct Worst {
        double needed_atol = -kInfinity;
        Index position = -1;
    };
    std::array<Worst, kWorst> worst;

    // Of equal errors the first one offered stays.
    void offer(Worst one) {
        for (int i = kWorst - 1; i >= 0 && one.needed_atol > worst[i].needed_atol; --i) {
            if (i + 1 < kWorst) worst[i + 1] = worst[i];
            worst[i] = one;
        }
    }

    void add(const Tally& later) {
        max_abs = std::max(max_abs, later.max_abs);
        max_ulp = std::max(max_ulp, later.max_ulp);
        largest = std::max(largest, later.largest);
        flushed += later.flushed;
        non_finite.add(later.non_finite);
        if (first_non_finite < 0) first_non_finite = later.first_non_finite;
        for (std::size_t bin = 0; bin < histogram.size(); ++bin) histogram[bin] += later.histogram[bin];
        saturated += later.saturated;
        smaller += later.smaller;
        sum += later.sum;
        needed_rtol = std::max(needed_rtol, later.needed_rtol);
        for (const Worst& one : later.worst) offer(one);
    }
};

// The indices along one axis that hold a mismatch.
struct Hits {
    Index first = PY_SSIZE_T_MAX, last = -1;
    std::vector<Mark> folded;  // not 0 at each such index, modulo kFold

    explicit Hits(Index length) : folded(std::min(length, kFold)) {}

    void span(Index from, Index to) {
        first = std::min(first, from);
        last = std::max(last, to);
    }
    void note(Index index) {
        span(index, index);
        folded[index % kFold] = 1;
    }
    // Notes a run of marks; its span is the caller's to note.
    void fold(Index start, const Mark* __restrict marks, Index count) {
        for (Index at = start % kFold; count; at = 0) {
            const Index part = std::min(count, kFold - at);
            Mark* __restrict to = folded.data() + at;
            for (Index i = 0; i < part; ++i) to[i] |= marks[i];
            marks += part;
            count -= part;
        }
    }
    void add(const Hits& other) {
        span(other.first, other.last);
        fold(0, other.folded.data(), other.folded.size());
    }
};

// Hits for each axis of the walk, and last for the row-major position. Empty until there is a mismatch.
struct Places {
    std::vector<Hits> hits;

    void note(const Layout& layout, const Tile& tile, const Mark* marks) {
        if (hits.empty()) {
            hits.reserve(layout.axes.size() + 1);
            for (const Axis& axis : layout.axes) hits.emplace_back(axis.length);
            // Positions are folded only where the walk takes them in runs.
            hits.emplace_back(tile.step == 1 ? layout.size : 0);
        }
        layout.each_outer(tile, [&](std::size_t axis, Index index) { hits[axis].note(index); });
        const Index columns = tile.columns;
        for (Index row = 0; row < tile.rows; ++row, marks += columns) {
            Index first = 0, end = columns;
            while (first + 8 <= end && !load<std::uint64_t>(marks + first)) first += 8;
            while (first < end && !marks[first]) ++first;
            if (first == end) continue;
            while (end - 8 > first && !load<std::uint64_t>(marks + end - 8)) end -= 8;
            while (!marks[end - 1]) --end;
            hits[1].note(tile.row + row);
            hits[0].span(tile.column + first, tile.column + end - 1);
            hits[0].fold(tile.column + first, marks + first, end - first);
            const Index start = tile.position + row * tile.row_step;
            hits.back().span(start + first * tile.step, start + (end - 1) * tile.step);
            if (tile.step == 1) hits.back().fold(start + first, marks + first, end - first);
        }
    }

    void add(Places&& other) {
        if (hits.empty()) return hits.swap(other.hits);
        for (std::size_t i = 0; i < other.hits.size(); ++i) hits[i].add(other.hits[i]);
    }

    // The hits along one of the arrays' own axes.
    Hits along(const Layout& layout, const Operand& array, int own) const {
        Hits found(array.length(own));
        for (std::size_t i = 0; i < layout.axes.size(); ++i) {
            const Axis& axis = layout.axes[i];
            if (own < axis.first || own > axis.last) continue;
            if (axis.first == axis.last) return hits[i];
            Index inner = 1;
            for (int other = own + 1; other <= axis.last; ++other) inner *= array.length(other);
            for (Index index = hits[i].first; index <= hits[i].last; ++index)
                if (hits[i].folded[index]) found.note(index / inner % array.length(own));
            return found;
        }
        found.note(0);  // the walk leaves out axes of length 1
        return found;
    }
};

}  // namespace ulprit::comparison
