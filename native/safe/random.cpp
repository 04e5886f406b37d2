// PyTorch's CPU stream of exponential samples, vectorised, with the smallest subnormal in place of zero.
//
// PyTorch joins two MT19937 words into u, a multiple of 2^-53 in [0, 1), computes -1 / rate * log1p(-u) in
// float64, and narrows that to float32 and then to the tensor's format.
#include "common/parallel.hpp"
#include "safe/encode.hpp"

using namespace ulprit;
using namespace ulprit::safe;

namespace {

// The Mersenne Twister of Matsumoto and Nishimura (1998), on borrowed state.
class Twister {
   public:
    static constexpr Index kWords = 624, kLag = 397;
    Index used;

    Twister(std::uint32_t* words, Index used) : used(used), words_(words) {}

    void fill(std::uint32_t* __restrict to, Index count) {
        while (count) {
            if (used == kWords) advance();
            const Index taken = std::min(count, kWords - used);
            const std::uint32_t* from = words_ + used;
            for (Index i = 0; i < taken; ++i) to[i] = temper(from[i]);
            used += taken, to += taken, count -= taken;
        }
    }

   private:
    std::uint32_t* words_;

    static ULPRIT_INLINE std::uint32_t temper(std::uint32_t y) {
        y ^= y >> 11;
        y ^= y << 7 & 0x9d2c5680;
        y ^= y << 15 & 0xefc60000;
        return y ^ y >> 18;
    }

    static ULPRIT_INLINE std::uint32_t step(std::uint32_t word, std::uint32_t next, std::uint32_t far) {
        return far ^ ((word & 0x80000000) | (next & 0x7fffffff)) >> 1 ^ (-(next & 1) & 0x9908b0df);
    }

    // A word depends on no new word nearer than 227 places, so both loops vectorise.
    void advance() {
        std::uint32_t* w = words_;
        for (Index i = 0; i < kWords - kLag; ++i) w[i] = step(w[i], w[i + 1], w[i + kLag]);
        for (Index i = kWords - kLag; i < kWords - 1; ++i) w[i] = step(w[i], w[i + 1], w[i + kLag - kWords]);
        w[kWords - 1] = step(w[kWords - 1], w[0], w[kLag - 1]);
        used = 0;
    }
};

constexpr Index kBlock = 512;
constexpr std::uint32_t kHighBits = (1u << 21) - 1;  // of the first word; the second gives the other 32

// How far the fast value may be from PyTorch's: the series below leaves out less than 2^-44 of the logarithm,
// and rounding in either computation adds less than 2^-49.
constexpr double kDoubt = 0x1p-42;

// An integer below 2^52 as a double, which AVX2 has no instruction for.
ULPRIT_INLINE F64x4 to_double(U64x4 n) { return bit_cast<F64x4>(n | bit_cast<std::uint64_t>(0x1p52)) - 0x1p52; }

// 1 - u for four pairs of words. Every step is exact.
ULPRIT_INLINE F64x4 complement(const std::uint32_t* words) {
    static_assert(PY_LITTLE_ENDIAN, "a pair of words is read as one integer");
    const U64x4 pairs = load<U64x4>(words);
    const F64x4 high = bit_cast<F64x4>((pairs & kHighBits) | bit_cast<std::uint64_t>(0x1p31));  // in units of 2^-21
    const F64x4 low = bit_cast<F64x4>(pairs >> 32 | bit_cast<std::uint64_t>(0.5));              // and of 2^-53
    return (0x1p31 + 1.5 - high) - low;
}

// log(x) = k log(2) + 2 atanh(s), for x = 2^k m with m within a factor sqrt(2) of 1, and s = (m - 1) / (m + 1).
// In two steps, because short loops let the processor overlap the long latencies of more elements.
ULPRIT_INLINE void split(F64x4 x, F64x4& k, F64x4& s) {
    const std::uint64_t root_half = bit_cast<std::uint64_t>(M_SQRT1_2), one = bit_cast<std::uint64_t>(1.0);
    const U64x4 shifted = bit_cast<U64x4>(x) + (one - root_half);
    const F64x4 m = bit_cast<F64x4>((shifted & ((std::uint64_t(1) << 52) - 1)) + root_half);
    k = to_double(shifted >> 52) - 1023.0;
    s = (m - 1.0) / (m + 1.0);
}

ULPRIT_INLINE F64x4 logarithm(F64x4 k, F64x4 s) {
    const F64x4 z = s * s, z2 = z * z;
    const F64x4 first = (2.0 + z * (2.0 / 3)) + z2 * (2.0 / 5 + z * (2.0 / 7));
    const F64x4 second = (2.0 / 9 + z * (2.0 / 11)) + z2 * (2.0 / 13 + z * (2.0 / 15));
    return k * M_LN2 + s * (first + z2 * z2 * second);
}

// PyTorch's float32 samples, for `count` pairs of words rounded up to a multiple of 8.
void transform(const std::uint32_t* words, Index count, double factor, float* to) {
    F64x4 k[kBlock / 4], s[kBlock / 4];
    float other[kBlock];
    count = ceil_div(count, 8) * 8;
    for (Index i = 0; i < count; i += 4) split(complement(words + 2 * i), k[i / 4], s[i / 4]);
    for (Index i = 0; i < count; i += 4) {
        const F64x4 log = logarithm(k[i / 4], s[i / 4]);
        store(to + i, __builtin_convertvector(log * (factor * (1 - kDoubt)), F32x4));
        store(other + i, __builtin_convertvector(log * (factor * (1 + kDoubt)), F32x4));
    }
    if (!std::memcmp(to, other, count * sizeof(float))) return;
    // About 1 in 200,000 is too near a float32 tie to call, and is computed as PyTorch does.
    for (Index i = 0; i < count; ++i) {
        if (to[i] == other[i]) continue;
        const std::uint64_t whole = std::uint64_t(words[2 * i] & kHighBits) << 32 | words[2 * i + 1];
        to[i] = float(factor * std::log1p(-(double(whole) * 0x1p-53)));
    }
}

template <class T>
void fill(Twister& twister, double rate, const Encoding& format, T* out, Index size) {
    KeepSubnormals guard;
    std::uint32_t words[2 * kBlock] = {};
    float values[kBlock];
    T codes[kBlock];
    for (Index start = 0; start < size; start += kBlock) {
        const Index count = std::min(kBlock, size - start);
        twister.fill(words, 2 * count);
        transform(words, count, -1.0 / rate, values);
        T* to = count == kBlock ? out + start : codes;
        // As integers, 1 is the smallest subnormal and both zeros are below it.
        const auto positive = [&](Index i) { return vmax(load<I32x8>(values + i), I32x8{} + 1); };
        if constexpr (sizeof(T) == 4) {
            for (Index i = 0; i < count; i += 8) store(to + i, positive(i));
        } else {
            const NonzeroEncoder encode(format);
            for (Index i = 0; i < count; i += 8) store_codes(to + i, encode(bit_cast<F32x8>(positive(i))));
        }
        if (to == codes) std::copy_n(codes, count, out + start);
    }
}

}  // namespace

// safe_exponential(words, used, rate, encoding, out) -> used
// `words` is the twister's state, of which `used` are spent; it is advanced in place.
ULPRIT_FUNCTION(safe_exponential) {
    PyObject *words_object, *description, *out_object;
    Index used;
    double rate;
    parse(args, "OndOO", &words_object, &used, &rate, &description, &out_object);
    const Buffer words(words_object, true), out(out_object, true);
    const Encoding format(description);
    require(used >= 0 && used <= Twister::kWords, "the position is outside the generator's state");
    require(rate > 0 && std::isfinite(rate), "the rate must be positive and finite");
    Twister twister(words.dense<std::uint32_t>(Twister::kWords), used);
    const auto run = [&](auto* codes) {
        WithoutGil released;
        fill(twister, rate, format, codes, out.size());
    };
    if (format.bits == 32)
        run(out.dense<std::uint32_t>(out.size()));
    else
        run(out.dense<std::uint16_t>(out.size()));
    return PyLong_FromSsize_t(twister.used);
}
