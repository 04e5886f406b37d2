// A chain of pointwise ops and reductions of rows, in float64. It goes through each row in blocks that stay in the
// first-level cache, so only the stored inputs are read from memory, and only the result is written.
#include <deque>
#include <utility>

#include "common/decode.hpp"
#include "common/streams.hpp"
#include "tape/functions.hpp"

using namespace ulprit;

namespace {

// In the order of OPS and ENDINGS in ulprit/_tape/row_loops.py.
enum class Op {
    Load, Recall, Add, Subtract, Multiply, Divide, Maximum, Minimum, Abs, Sqrt, Exp, Sigmoid, Tanh, Keep, Drop, Count
};
enum class Ending { Sum, Maximum, Store, Count };

constexpr Index kBlock = 4 * kVectors;
constexpr Index kSegment = 1 << 16;  // elements of one chunk, and of a piece of a long row
constexpr Index kMostRegisters = 1 << 12;

struct Register {
    F64x4 vectors[kVectors];

    double* values() { return reinterpret_cast<double*>(vectors); }
    void fill(double value, Index count) { std::fill_n(vectors, ceil_div(count, 4), splat(value)); }
};

struct Instruction {
    Op op;
    Index to, a, b;  // registers; `a` is a source for a load, and an earlier pass whose values are recalled
};

// Its ending puts the sum or the maximum of `from` in all of register `to`, or stores `from` as the result.
struct Pass {
    Index length, to, from;
    Ending ending;
    std::vector<Instruction> instructions;
    Index kept = -1;  // the block of the scratch memory from which its values are kept for a later pass
};

template <class Each>
void for_items(PyObject* tuple, const Each& each) {
    require(PyTuple_Check(tuple), "a tuple is needed");
    for (Index i = 0; i < PyTuple_Size(tuple); ++i) each(PyTuple_GetItem(tuple, i));
}

// Its axes are those of the rows, and then the one along a row.
struct Source {
    Buffer bits;
    Codec codec;

    Source(PyObject* array, PyObject* description) : bits(array), codec(description, bits) {}
    Index step() const { return bits.stride(bits.ndim() - 1); }

    void read(const char* row, Index at, Index count, Register& to) const {
        const char* from = row + at * step();
        codec.decode(from, step(), count, to.values());
        // These arrive while the block is computed.
        if (step() == codec.width)
            for (Index i = 0; i < count * step(); i += 64) prefetch(from, 2 * kBlock * step() + i);
    }

    const char* row(Index number) const {
        const char* start = bits.data();
        for (int axis = bits.ndim() - 2; axis >= 0; number /= bits.shape(axis--))
            start += number % bits.shape(axis) * bits.stride(axis);
        return start;
    }
};

template <class F>
ULPRIT_INLINE void apply(Register& to, const Register& a, const Register& b, Index vectors, F f) {
#pragma GCC unroll 4
    for (Index i = 0; i < vectors; ++i) to.vectors[i] = f(a.vectors[i], b.vectors[i]);
}

void compute(Op op, Register& to, const Register& a, const Register& b, Index n) {
    switch (op) {
        case Op::Add: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return x + y; });
        case Op::Subtract: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return x - y; });
        case Op::Multiply: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return x * y; });
        case Op::Divide: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return x / y; });
        case Op::Maximum: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return maximum(x, y); });
        case Op::Minimum: return apply(to, a, b, n, [](F64x4 x, F64x4 y) { return minimum(x, y); });
        case Op::Keep: return apply(to, a, b, n, [](F64x4 x, F64x4 mask) { return mask != 0 ? x : splat(-0.0); });
        case Op::Drop: return apply(to, a, b, n, [](F64x4 x, F64x4 mask) { return mask != 0 ? splat(-0.0) : x; });
        case Op::Abs: return apply(to, a, b, n, [](F64x4 x, F64x4) { return abs(x); });
        case Op::Sqrt: return apply(to, a, b, n, [](F64x4 x, F64x4) { return root(x); });
        case Op::Exp: return exp(a.vectors, to.vectors, n);
        case Op::Sigmoid: return sigmoid(a.vectors, to.vectors, n);
        default: return tanh(a.vectors, to.vectors, n);
    }
}

// Sixteen lanes, so that no step waits for the last.
template <class F>
ULPRIT_INLINE void fold(F64x4 (&lanes)[4], const Register& block, Index count, double neutral, F f) {
    Index i = 0;
    for (; i + 16 <= count; i += 16)
        for (int q = 0; q < 4; ++q) lanes[q] = f(lanes[q], block.vectors[i / 4 + q]);
    for (; i < count; i += 4)
        lanes[0] = f(lanes[0], I64x4{0, 1, 2, 3} < count - i ? block.vectors[i / 4] : splat(neutral));
}

struct Loop {
    std::deque<Source> sources;
    std::vector<double> constants;  // in the first registers
    std::vector<Pass> passes;
    Index registers = 0, scratch = 0, rows = 0, longest = 0;
    double* out = nullptr;

    Index width() const { return passes.back().length; }

    // The elements [start, stop) of one row of the result.
    void run(std::vector<Register>& file, std::vector<const char*>& starts, Index row, Index start, Index stop) const {
        for (std::size_t i = 0; i < sources.size(); ++i) starts[i] = sources[i].row(row);
        for (const Pass& pass : passes) {
            const bool stores = pass.ending == Ending::Store, sums = pass.ending == Ending::Sum;
            const F64x4 neutral = splat(sums ? 0.0 : -kInfinity);
            F64x4 lanes[4] = {neutral, neutral, neutral, neutral};
            for (Index at = stores ? start : 0, end = stores ? stop : pass.length; at < end; at += kBlock) {
                const Index count = std::min(kBlock, end - at), vectors = ceil_div(count, 4);
                const auto kept = [&](const Pass& of) { return file[registers + of.kept + at / kBlock].vectors; };
                for (const Instruction& one : pass.instructions) {
                    if (one.op == Op::Load) sources[one.a].read(starts[one.a], at, count, file[one.to]);
                    else if (one.op == Op::Recall) std::copy_n(kept(passes[one.a]), vectors, file[one.to].vectors);
                    else compute(one.op, file[one.to], file[one.a], file[one.b], vectors);
                }
                if (pass.kept >= 0) std::copy_n(file[pass.from].vectors, vectors, kept(pass));
                if (stores)
                    copy(&file[pass.from], out + row * width() + at, 8 * count, 8 * rows * width() >= kStreamsFrom);
                else if (sums) fold(lanes, file[pass.from], count, 0, [](F64x4 x, F64x4 y) { return x + y; });
                else fold(lanes, file[pass.from], count, -kInfinity, [](F64x4 x, F64x4 y) { return maximum(x, y); });
            }
            if (stores) continue;
            F64x4 all = maximum(maximum(lanes[0], lanes[1]), maximum(lanes[2], lanes[3]));
            for (int lane = 1; lane < 4; ++lane) all = maximum(all, splat(all[lane]));
            const double value = sums ? total((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) : all[0];
            file[pass.to].fill(value, std::min(kBlock, longest));
        }
    }

    void run() const {
        // A row is cut in pieces only where no piece would repeat a reduction.
        const bool reduces = std::any_of(passes.begin(), passes.end() - 1, [](auto& pass) { return pass.length > 1; });
        const Index piece = reduces ? width() : std::min(kSegment, width()), pieces = ceil_div(width(), piece);
        const Index items = rows * pieces, group = ceil_div(kSegment, reduces ? longest : piece);
        parallel_for(ceil_div(items, group), 1, [&](Index chunk) {
            std::vector<Register> file(registers + scratch);
            std::vector<const char*> starts(sources.size());
            for (std::size_t i = 0; i < constants.size(); ++i) file[i].fill(constants[i], kBlock);
            for (Index item = chunk * group; item < std::min(items, (chunk + 1) * group); ++item) {
                const Index start = item % pieces * piece;
                run(file, starts, item / pieces, start, std::min(width(), start + piece));
            }
            finish_streams();
        });
    }

    Index checked(Index number) {
        require(number >= 0 && number < kMostRegisters, "there is no such register");
        registers = std::max(registers, number + 1);
        return number;
    }

    void add_source(PyObject* item) {
        PyObject *array, *description;
        require(PyTuple_Check(item), "a source is a tuple");
        parse(item, "OO", &array, &description);
        const Buffer& bits = sources.emplace_back(array, description).bits;
        require(bits.ndim() && bits.size() && bits.size() / bits.shape(bits.ndim() - 1) == rows,
                "a source has other rows");
    }

    void add_pass(PyObject* item) {
        Pass& pass = passes.emplace_back();
        PyObject* instructions;
        int ending;
        require(PyTuple_Check(item), "a pass is a tuple");
        parse(item, "ninnO", &pass.length, &ending, &pass.to, &pass.from, &instructions);
        require(pass.length > 0 && ending >= 0 && ending < int(Ending::Count), "a pass needs a length and an ending");
        pass.ending = Ending(ending), checked(pass.to), checked(pass.from);
        longest = std::max(longest, pass.length);
        for_items(instructions, [&](PyObject* fields) {
            Index op, to, a, b;
            require(PyTuple_Check(fields), "an instruction is a tuple");
            parse(fields, "nnnn", &op, &to, &a, &b);
            require(op >= 0 && op < Index(Op::Count), "there is no such op");
            if (Op(op) == Op::Load) {
                require(a >= 0 && a < Index(sources.size()), "there is no such source");
                const Buffer& bits = sources[a].bits;
                require(bits.shape(bits.ndim() - 1) >= pass.length, "a source is shorter than its pass");
            } else if (Op(op) == Op::Recall) {
                require(a >= 0 && a + 1 < Index(passes.size()) && passes[a].length == pass.length,
                        "there is no such pass");
                if (passes[a].kept < 0)
                    passes[a].kept = std::exchange(scratch, scratch + ceil_div(pass.length, kBlock));
            } else {
                checked(a), checked(b);
            }
            pass.instructions.push_back({Op(op), checked(to), a, b});
        });
    }
};

}  // namespace

// run_rows(sources, constants, passes, out): `out` is a float64 matrix, of which the last pass stores each row.
// All are tuples. A source is (bits, codec), a pass (length, ending, to, from, instructions), and an instruction
// (op, to, a, b).
ULPRIT_FUNCTION(run_rows) {
    PyObject *sources, *constants, *passes, *out_object;
    parse(args, "OOOO", &sources, &constants, &passes, &out_object);
    const Buffer out(out_object, true);
    require(out.ndim() == 2, "the result must have two axes");
    Loop loop;
    loop.rows = out.shape(0), loop.out = out.dense<double>(out.size());
    for_items(sources, [&](PyObject* item) { loop.add_source(item); });
    for_items(constants, [&](PyObject* item) {
        loop.checked(Index(loop.constants.size()));
        loop.constants.push_back(PyFloat_AsDouble(item));
        if (PyErr_Occurred()) throw PythonError{};
    });
    for_items(passes, [&](PyObject* item) { loop.add_pass(item); });
    require(!loop.passes.empty() && loop.width() == out.shape(1), "the last pass must be as long as a row");
    for (const Pass& pass : loop.passes)
        require((pass.ending == Ending::Store) == (&pass == &loop.passes.back()), "just the last pass stores");
    {
        WithoutGil released;
        loop.run();
    }
    Py_RETURN_NONE;
}
