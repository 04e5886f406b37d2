// (weights / noise).argmax(-1) in one pass, with PyTorch's result: each quotient is computed in float32 and rounded
// to the tensor's format, and the first of the largest wins. Weights are finite and not negative; noise is positive.
#include "common/decode.hpp"
#include "common/parallel.hpp"
#include "safe/encode.hpp"

using namespace ulprit;
using namespace ulprit::safe;

namespace {

constexpr Index kBlock = 1 << 9;       // decoded at a time, to stay in the first-level cache
constexpr Index kPerThread = 1 << 18;  // elements: about 100 us of work, twice the cost of a thread

Index winner(const Buffer& weights, const Buffer& noise, Index row, const Codec& codec, const Encoding& format) {
    // Two gaps of the format: nothing further below a value rounds to the same code.
    const double gap = 2.0 / (1 << format.fraction_bits), least_gap = std::ldexp(gap, format.min_exponent);
    float quotients[kBlock], divisors[kBlock];
    Index best = 0;
    std::uint32_t best_code = 0;
    for (Index start = 0; start < weights.shape(1); start += kBlock) {
        const Index count = std::min(kBlock, weights.shape(1) - start);
        const auto read = [&](const Buffer& from, float* to) {
            codec.decode(from.data() + row * from.stride(0) + start * from.stride(1), from.stride(1), count, to);
        };
        read(weights, quotients), read(noise, divisors);
        std::int32_t largest = 0;  // as integers, which order these floats and let the loop vectorise
        for (Index i = 0; i < count; ++i) {
            quotients[i] = std::fabs(quotients[i] / divisors[i]);
            largest = std::max(largest, bit_cast<std::int32_t>(quotients[i]));
        }
        const std::uint32_t code = format.encode(bit_cast<float>(largest));
        if (code <= best_code) continue;
        const double floor = std::min<double>(bit_cast<float>(largest), format.max) * (1 - gap) - least_gap;
        Index i = 0;
        while (quotients[i] < floor || format.encode(quotients[i]) != code) ++i;
        best = start + i, best_code = code;
    }
    return best;
}

}  // namespace

// safe_race(weights, noise, codec, encoding, out): two arrays of (rows, categories) to an index for each row
ULPRIT_FUNCTION(safe_race) {
    PyObject *weights_object, *noise_object, *source, *target, *out_object;
    parse(args, "OOOOO", &weights_object, &noise_object, &source, &target, &out_object);
    const Buffer weights(weights_object), noise(noise_object), out(out_object, true);
    const Codec codec(source, weights);
    const Encoding format(target);
    require(weights.ndim() == 2 && noise.ndim() == 2 && weights.shape(0) == noise.shape(0) &&
                weights.shape(1) == noise.shape(1) && weights.itemsize() == noise.itemsize() && weights.shape(1) > 0,
            "weights and noise must be matrices of one shape and type");
    const Index rows = weights.shape(0), group = ceil_div(kPerThread, weights.shape(1));
    auto* winners = out.dense<std::int64_t>(rows);
    {
        WithoutGil released;
        parallel_for(ceil_div(rows, group), 1, [&](Index chunk) {
            for (Index row = chunk * group; row < std::min(rows, (chunk + 1) * group); ++row)
                winners[row] = winner(weights, noise, row, codec, format);
        });
    }
    Py_RETURN_NONE;
}
