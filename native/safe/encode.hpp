// From values to the codes of a signed float format, rounding to nearest even. All need KeepSubnormals.
#pragma once
#include <cmath>

#include "common/binding.hpp"
#include "common/simd.hpp"

namespace ulprit::safe {

// Made from the tuple of ulprit.safe._storage.encoding.
struct Encoding {
    int bits, fraction_bits, min_exponent;
    std::uint32_t top;  // the code of infinity, or of the largest value where there is none
    std::uint32_t nan;
    int has_infinity, has_negative_zero;
    double max;

    explicit Encoding(PyObject* description) {
        require(PyTuple_Check(description), "an encoding is a tuple");
        parse(description, "iiiIIppd", &bits, &fraction_bits, &min_exponent, &top, &nan, &has_infinity,
              &has_negative_zero, &max);
        require(fraction_bits >= 1 && fraction_bits <= 23 && bits > fraction_bits && bits <= 32 &&
                    min_exponent >= -126 && min_exponent <= 0,
                "the format does not lie within float32");
    }

    Index width() const { return bits <= 8 ? 1 : bits <= 16 ? 2 : 4; }

    // Overflow gives infinity, or saturates where there is none.
    std::uint32_t encode(double x) const {
        if (x != x) return nan;
        const auto size = bit_cast<std::uint64_t>(std::fabs(x));
        const int dropped = 52 - fraction_bits;
        const auto smallest_normal = std::uint64_t(1023 + min_exponent) << 52;
        std::uint64_t code;
        if (size < smallest_normal) {
            // Beside this number, float64's gap is the smallest subnormal: the addition does the rounding.
            const std::uint64_t anchor = smallest_normal + (std::uint64_t(dropped) << 52);
            code = bit_cast<std::uint64_t>(std::fabs(x) + bit_cast<double>(anchor)) - anchor;
        } else {
            const std::uint64_t half = (std::uint64_t(1) << (dropped - 1)) - 1 + (size >> dropped & 1);
            code = (size - smallest_normal + (std::uint64_t(1) << 52) + half) >> dropped;
        }
        code = std::min<std::uint64_t>(code, top);
        return std::uint32_t(code) | std::uint32_t(std::signbit(x) && (code || has_negative_zero)) << (bits - 1);
    }
};

// Encoding::encode for eight float32 values and a format of at most 16 bits, except that only zero becomes zero.
class NonzeroEncoder {
   public:
    explicit NonzeroEncoder(const Encoding& format)
        : is_float16_(format.bits == 16 && format.fraction_bits == 10),
          is_bfloat16_(format.bits == 16 && format.fraction_bits == 7),
          dropped_(23 - format.fraction_bits),
          sign_shift_(32 - format.bits),
          smallest_normal_(I32x8{} + ((127 + format.min_exponent) << 23)),
          anchor_(smallest_normal_ + (dropped_ << 23)),
          rebias_(bit_cast<U32x8>((1 << 23) - smallest_normal_ + ((1 << (dropped_ - 1)) - 1))),
          top_(I32x8{} + int(format.top)),
          sign_of_zero_(U32x8{} + (format.has_negative_zero ? 0x80000000u : 0)) {}

    // The code of NaN is not defined.
    ULPRIT_INLINE I32x8 operator()(F32x8 x) const {
        const I32x8 size = bit_cast<I32x8>(abs(x));
#if defined(__F16C__)
        if (is_float16_) {
            const I32x8 least = (size != 0) & bit_cast<std::int32_t>(0x1p-24f);
            const F32x8 raised = bit_cast<F32x8>(vmax(size, least) | (bit_cast<I32x8>(x) ^ size));
            return bit_cast<I32x8>(_mm256_cvtepu16_epi32(_mm256_cvtps_ph(raised, _MM_FROUND_TO_NEAREST_INT)));
        }
#endif
        if (is_bfloat16_) {
            // The upper half of a float32, subnormals and infinity included.
            const I32x8 least = (size != 0) & (1 << 16);
            const U32x8 raised = bit_cast<U32x8>(vmax(size, least) | (bit_cast<I32x8>(x) ^ size));
            return bit_cast<I32x8>((raised + 0x7fff + (raised >> 16 & 1)) >> 16);
        }
        const U32x8 raw = bit_cast<U32x8>(size);
        const I32x8 small = bit_cast<I32x8>(abs(x) + bit_cast<F32x8>(anchor_)) - anchor_;
        const I32x8 normal = bit_cast<I32x8>((raw + rebias_ + (raw >> dropped_ & 1)) >> dropped_);
        const I32x8 nonzero = vmin(size, I32x8{} + 1);
        const I32x8 code = vmax(vmin(size < smallest_normal_ ? small : normal, top_), nonzero);
        const U32x8 sign = bit_cast<U32x8>(x) & (bit_cast<U32x8>(nonzero) << 31 | sign_of_zero_);
        return code | bit_cast<I32x8>(sign >> sign_shift_);
    }

   private:
    [[maybe_unused]] bool is_float16_;
    bool is_bfloat16_;
    int dropped_, sign_shift_;
    I32x8 smallest_normal_, anchor_;
    U32x8 rebias_;
    I32x8 top_;
    U32x8 sign_of_zero_;
};

// Stores eight codes, each of which fits a T.
template <class T>
ULPRIT_INLINE void store_codes(T* to, I32x8 codes) {
#if defined(__AVX2__)
    const __m256i wide = bit_cast<__m256i>(codes);
    const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
    if constexpr (sizeof(T) == 2) return store(to, halves);
    if constexpr (sizeof(T) == 1) return store(to, _mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
#endif
    for (int lane = 0; lane < 8; ++lane) to[lane] = T(codes[lane]);
}

}  // namespace ulprit::safe
