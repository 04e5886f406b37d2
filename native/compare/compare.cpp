// Compares two arrays under a fixed tolerance, in one pass that also gathers what explains a failure.
#include <memory>
#include <mutex>
#include <utility>

#include "compare/worker.hpp"

using namespace ulprit;
using namespace ulprit::comparison;

namespace {

// Elements in a chunk: about 60 us of work, the cost of starting a thread.
constexpr Index kChunk = 1 << 18;
// Together these bound the memory for tallies and threads; fewer threads already fill the memory bus.
constexpr Index kMostChunks = 64, kMostThreads = 16;

template <class T>
void walk(const Operand& actual, const Operand& expected, const Layout& layout, Rule rule, Tally& tally,
          Places& places) {
    Shared shared;
    // Where the time goes into the call or into turning, a brief walk would save less than a second one costs.
    rule.brief &= layout.size > kChunk && !layout.turned;
    if (layout.size <= kChunk) {
        Worker<T> worker(actual, expected, layout, rule, shared);
        worker.run(0, layout.panels);
        tally = worker.tally;
        return places.add(std::move(worker.places));
    }
    const Index each = ceil_div(layout.panels, std::min(ceil_div(layout.size, kChunk), kMostChunks));
    std::vector<Tally> tallies(ceil_div(layout.panels, each));
    const Index chunks = tallies.size();
    std::mutex lock;
    WithoutGil released;
    do {
        parallel_for(chunks, std::max<Index>(2, chunks / kMostThreads), [&](Index chunk) {
            Worker<T> worker(actual, expected, layout, rule, shared);
            worker.run(chunk * each, std::min(layout.panels, (chunk + 1) * each));
            tallies[chunk] = worker.tally;
            const std::lock_guard<std::mutex> held(lock);  // a union is the same in any order
            places.add(std::move(worker.places));
        });
    } while (std::exchange(rule.brief, false) && shared.failed);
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

// compare(actual, expected, plan, atol, rtol, equal_nan, brief)
//     -> (size, max_abs, max_ulp, flushed, largest, details or None)
// plan: (codec, form, codec, form, precision, smallest normal, lowest, highest); see Rule.
// With `brief`, a pass may leave max_abs, max_ulp and flushed short.
ULPRIT_FUNCTION(compare) {
    PyObject *bits[2], *codecs[2];
    int forms[2], equal_nan, brief;
    Rule rule;
    parse(args, "OO(OiOiiddd)ddpp", &bits[0], &bits[1], &codecs[0], &forms[0], &codecs[1], &forms[1], &rule.precision,
          &rule.smallest_normal, &rule.lowest, &rule.highest, &rule.tolerance.atol, &rule.tolerance.rtol, &equal_nan,
          &brief);
    rule.equal_nan = equal_nan;
    rule.brief = brief;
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
