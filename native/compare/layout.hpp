// Two arrays of one shape, in any strides, cut into tiles that are read in the order of memory.
#pragma once
#include <cstdlib>
#include <vector>

#include "compare/exact.hpp"
#include "common/decode.hpp"
#include "common/parallel.hpp"

namespace ulprit::comparison {

// Elements in a tile: its decoded values and errors stay in a 32 KiB cache.
constexpr Index kTile = 2048;
// The side of the square in which a transposed array is turned: 256 KiB of floats stay in the second cache.
constexpr Index kPanel = 256;
// The longest axis whose mismatches are noted index by index. A longer one is folded at this length,
// which keeps every period that divides 3 * 5 * 4096.
constexpr Index kFold = 61440;

// In the order of the constants in ulprit/_compare/values.py.
enum class Form { Real, Complex, Packed, Count };

// Where a rectangle of one array lies. Strides are in bytes.
struct Patch {
    const char* data;
    Index row_stride, stride;
};

struct Operand {
    const Buffer buffer;
    const Codec codec;
    const Form form;

    Operand(PyObject* bits, PyObject* description, int form_number)
        : buffer(bits), codec(description, buffer), form(Form(form_number)) {
        require(form_number >= 0 && form_number < int(Form::Count), "unknown form of array");
        require(!complex() || (buffer.ndim() && buffer.shape(ndim()) == 2), "a complex array ends in an axis of 2");
        require(!packed() || (buffer.ndim() && codec.kind == Kind::Table), "a packed array is made of bytes");
        require(!packed() || buffer.shape(ndim() - 1) <= PY_SSIZE_T_MAX / 2, "an array is too large");
    }

    bool complex() const { return form == Form::Complex; }
    bool packed() const { return form == Form::Packed; }
    bool long_integers() const { return codec.kind == Kind::Int64 || codec.kind == Kind::UInt64; }
    bool fits_float() const { return !complex() && (codec.width <= 2 || codec.kind == Kind::Float32); }
    int ndim() const { return buffer.ndim() - complex(); }
    Index length(int axis) const { return buffer.shape(axis) << (packed() && axis == ndim() - 1); }

    bool dense(const Patch& patch, Index rows, Index columns) const {
        return form == Form::Real && !codec.swapped && patch.stride == codec.width &&
               (rows == 1 || patch.row_stride == columns * codec.width);
    }

    // Writes the real parts of a patch, row after row.
    template <class T>
    void decode(const Patch& patch, Index rows, Index columns, T* to) const {
        if (packed()) {
            for (Index row = 0; row < rows; ++row)
                for (Index column = 0; column < columns; column += 2, to += 2) {
                    const std::uint8_t byte = patch.data[row * patch.row_stride + column / 2 * patch.stride];
                    to[0] = codec.table[byte & 15];
                    to[1] = codec.table[byte >> 4];
                }
        } else if (patch.row_stride == columns * patch.stride) {
            decode_run(patch.data, patch.stride, rows * columns, to);
        } else {
            for (Index row = 0; row < rows; ++row)
                decode_run(patch.data + row * patch.row_stride, patch.stride, columns, to + row * columns);
        }
    }

    Number read(const char* row, Index stride, Index column) const {
        if (packed()) return {codec.table[std::uint8_t(row[column / 2 * stride]) >> (column % 2 * 4) & 15]};
        const char* from = row + column * stride;
        if (codec.kind == Kind::Int64) return split(codec.element<std::int64_t>(from));
        if (codec.kind == Kind::UInt64) return split(codec.element<std::uint64_t>(from));
        return {value(from), 0, complex() ? value(from + buffer.stride(ndim())) : 0};
    }

    // The element at a row-major position.
    Number at(Index position) const {
        const int last = ndim() - 1;
        if (last < 0) return read(buffer.data(), 0, 0);
        const Index column = position % length(last);
        const char* row = buffer.data();
        for (int axis = last; axis > 0; --axis) {
            position /= length(axis);
            row += position % length(axis - 1) * buffer.stride(axis - 1);
        }
        return read(row, buffer.stride(last), column);
    }

   private:
    double value(const char* from) const {
        if (codec.kind == Kind::Float64) return codec.element<double>(from);
        if (codec.kind == Kind::Float32) return codec.element<float>(from);
        double decoded;
        codec.decode(from, 0, 1, &decoded);
        return decoded;
    }

    // A table is read one element at a time, which int8 and uint8 have no need of. Their top codes tell them.
    template <class T>
    void decode_run(const char* __restrict from, Index stride, Index count, T* __restrict to) const {
        const bool bytes = stride == 1 && codec.kind == Kind::Table && codec.table[127] == 127;
        if (bytes && codec.table[255] == -1)
            for (Index i = 0; i < count; ++i) to[i] = std::int8_t(from[i]);
        else if (bytes && codec.table[255] == 255)
            for (Index i = 0; i < count; ++i) to[i] = std::uint8_t(from[i]);
        else
            codec.decode(from, stride, count, to);
    }

    template <class Integer>
    static Number split(Integer whole) {
        const double high = double(whole >> 32) * 0x1p32, low = double(whole & 0xffffffff), sum = high + low;
        return {sum, low - (sum - high)};
    }
};

// An axis of the walk: the arrays' axes `first` to `last`, merged.
struct Axis {
    Index length = 1, stride[2] = {0, 0};
    Index step = 0;  // in row-major positions
    int first = 0, last = -1;
};

// A rectangle over the two innermost axes of the walk.
struct Tile {
    Patch patch[2];
    Index outer;  // the row-major index over the other axes
    Index row, column, rows, columns;
    Index position, row_step, step;

    Index size() const { return rows * columns; }
    Index position_of(Index i) const { return position + i / columns * row_step + i % columns * step; }

    Tile band(Index from, Index count) const {
        Tile part = *this;
        for (Patch& one : part.patch) one.data += from * one.row_stride;
        part.row += from;
        part.rows = count;
        part.position += from * row_step;
        return part;
    }
};

// The walk. A panel is one tile, or a band of tiles where `expected` must be turned first.
class Layout {
   public:
    std::vector<Axis> axes;  // innermost first; at least two
    Index size = 1, panels = 0, panel_rows = 1, panel_columns = 1;
    bool turned = false;

    Layout(const Operand& actual, const Operand& expected) : operands_{&actual, &expected} {
        require(actual.ndim() == expected.ndim(), "the arrays differ in shape");
        const bool packed = actual.packed() || expected.packed();
        axes.reserve(actual.ndim() + 2);
        for (int i = actual.ndim() - 1; i >= 0; --i) {
            const Index length = actual.length(i);
            require(length >= 0 && length == expected.length(i), "the arrays differ in shape");
            if (length > 1) axes.push_back({length, {actual.buffer.stride(i), expected.buffer.stride(i)}, size, i, i});
            require(!__builtin_mul_overflow(size, length, &size), "an array is too large");
        }
        if (!size) return;
        // Two values share a byte along the last axis of a packed array, so that axis stays as it is.
        for (std::size_t i = packed + 1; i < axes.size(); ++i)
            for (std::size_t j = i; j > packed && reach(axes[j], 0) < reach(axes[j - 1], 0); --j)
                std::swap(axes[j], axes[j - 1]);
        for (std::size_t i = packed; i + 1 < axes.size();)
            if (!merge(i)) ++i;
        if (axes.size() < 2) axes.resize(2);
        if (!packed) bring_forward_expected();

        const Index room = turned ? kPanel * kPanel : kTile, widest = turned ? kPanel : kTile;
        // Equal parts, so that no sliver is left over; a multiple of 32 keeps whole vectors and whole bytes.
        const Index part = ceil_div(axes[0].length, ceil_div(axes[0].length, widest));
        panel_columns = std::min(axes[0].length, ceil_div(part, 32) * 32);
        panel_rows = std::min(axes[1].length, room / panel_columns);
        across_ = ceil_div(axes[0].length, panel_columns);
        down_ = ceil_div(axes[1].length, panel_rows);
        panels = size / axes[0].length / axes[1].length * across_ * down_;
    }

    Tile panel(Index number) const {
        const Axis &x = axes[0], &y = axes[1];
        Tile tile;
        tile.column = number % across_ * panel_columns;
        tile.row = number / across_ % down_ * panel_rows;
        tile.outer = number / across_ / down_;
        tile.columns = std::min(panel_columns, x.length - tile.column);
        tile.rows = std::min(panel_rows, y.length - tile.row);
        tile.position = tile.row * y.step + tile.column * x.step;
        tile.row_step = y.step;
        tile.step = x.step;
        for (int side : {0, 1}) {
            const Index stored = tile.column >> operands_[side]->packed();
            const Index offset = tile.row * y.stride[side] + stored * x.stride[side];
            tile.patch[side] = {operands_[side]->buffer.data() + offset, y.stride[side], x.stride[side]};
        }
        each_outer(tile, [&](std::size_t i, Index index) {
            tile.position += index * axes[i].step;
            for (int side : {0, 1}) tile.patch[side].data += index * axes[i].stride[side];
        });
        return tile;
    }

    // Calls visit(axis, index) for each axis outside a tile.
    template <class Visit>
    void each_outer(const Tile& tile, const Visit& visit) const {
        Index rest = tile.outer;
        for (std::size_t i = 2; i < axes.size(); rest /= axes[i++].length) visit(i, rest % axes[i].length);
    }

   private:
    // How far a step moves in memory. A broadcast axis goes outermost.
    static Index reach(const Axis& axis, int side) {
        return axis.stride[side] ? std::abs(axis.stride[side]) : PY_SSIZE_T_MAX;
    }

    bool merge(std::size_t i) {
        Axis& inner = axes[i];
        const Axis& outer = axes[i + 1];
        if (inner.length * outer.length > kFold || outer.step != inner.step * inner.length) return false;
        for (int side : {0, 1})
            if (outer.stride[side] != inner.stride[side] * inner.length) return false;
        inner.length *= outer.length;
        inner.first = outer.first;
        axes.erase(axes.begin() + i + 1);
        return true;
    }

    // Where `expected` runs along another axis than `actual`, that axis becomes the rows.
    void bring_forward_expected() {
        const auto nearest = std::min_element(axes.begin(), axes.end(),
                                              [](const Axis& x, const Axis& y) { return reach(x, 1) < reach(y, 1); });
        turned = nearest != axes.begin() && axes[0].stride[1] != 0;
        if (turned) std::rotate(axes.begin() + 1, nearest, nearest + 1);
    }

    const Operand* operands_[2];
    Index across_ = 1, down_ = 1;
};

// to[column][row] = from[row][column] for a square of four.
template <class T>
ULPRIT_INLINE void turn_square(const T* from, Index from_stride, T* to, Index to_stride) {
    typedef T Four __attribute__((vector_size(4 * sizeof(T))));
    const Four a = load<Four>(from), b = load<Four>(from + from_stride);
    const Four c = load<Four>(from + 2 * from_stride), d = load<Four>(from + 3 * from_stride);
    const Four ab0 = {a[0], b[0], a[1], b[1]}, ab1 = {a[2], b[2], a[3], b[3]};
    const Four cd0 = {c[0], d[0], c[1], d[1]}, cd1 = {c[2], d[2], c[3], d[3]};
    store(to, Four{ab0[0], ab0[1], cd0[0], cd0[1]});
    store(to + to_stride, Four{ab0[2], ab0[3], cd0[2], cd0[3]});
    store(to + 2 * to_stride, Four{ab1[0], ab1[1], cd1[0], cd1[1]});
    store(to + 3 * to_stride, Four{ab1[2], ab1[3], cd1[2], cd1[3]});
}

// Asks for `count` runs of memory ahead of their use: each is too short for the hardware to guess it.
inline void prefetch_runs(const char* from, Index stride, Index count, Index bytes) {
    for (Index run = 0; run < count; ++run)
        for (Index byte = 0; byte < bytes; byte += 64) __builtin_prefetch(from + run * stride + byte, 0, 2);
}

// As Operand::decode, for a patch whose columns are the runs in memory.
template <class T>
void decode_turned(const Codec& codec, const Patch& patch, Index rows, Index columns, T* to) {
    constexpr Index kStrip = 16;  // floats in a cache line
    alignas(64) T strip[kStrip][kPanel];
    for (Index top = 0; top < rows; top += kPanel) {
        const Index height = std::min(kPanel, rows - top);
        for (Index left = 0; left < columns; left += kStrip) {
            const Index width = std::min(kStrip, columns - left);
            const char* from = patch.data + top * patch.row_stride + left * patch.stride;
            for (Index c = 0; c < width; ++c) {
                if (patch.row_stride == codec.width && left + c + kStrip < columns)
                    prefetch_runs(from + (c + kStrip) * patch.stride, 0, 1, height * codec.width);
                codec.decode(from + c * patch.stride, patch.row_stride, height, strip[c]);
            }
            T* corner = to + top * columns + left;
            Index r = 0;
            if (width == kStrip)
                for (; r + 4 <= height; r += 4)
                    for (Index c = 0; c < kStrip; c += 4)
                        turn_square(&strip[c][r], kPanel, corner + r * columns + c, columns);
            for (; r < height; ++r)
                for (Index c = 0; c < width; ++c) corner[r * columns + c] = strip[c][r];
        }
    }
}

}  // namespace ulprit::comparison
