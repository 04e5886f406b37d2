// From stored bits to values, for every format.
#pragma once
#include <algorithm>
#include <type_traits>

#include "common/binding.hpp"
#include "common/simd.hpp"

namespace ulprit {

// In the order of KINDS in ulprit/_native/__init__.py. Table: any one-byte format, by its 256 values.
enum class Kind { Float64, Float32, Float16, BFloat16, Table, Int16, Int32, Int64, UInt16, UInt32, UInt64, Count };

ULPRIT_INLINE U32x8 load_u16x8(const void* from) {
#if defined(__AVX2__)
    return bit_cast<U32x8>(_mm256_cvtepu16_epi32(load<__m128i>(from)));
#else
    return __builtin_convertvector(load<U16x8>(from), U32x8);
#endif
}

ULPRIT_INLINE F32x8 load_bfloat16(const void* from) { return bit_cast<F32x8>(load_u16x8(from) << 16); }

ULPRIT_INLINE F32x8 load_float16(const void* from) {
#if defined(__F16C__)
    return _mm256_cvtph_ps(load<__m128i>(from));
#else
    const U32x8 half = load_u16x8(from), magnitude = half & 0x7fff;
    const U32x8 normal = (magnitude << 13) + (112u << 23), special = (magnitude << 13) | 0x7f800000u;
    const U32x8 small = bit_cast<U32x8>(__builtin_convertvector(bit_cast<I32x8>(magnitude), F32x8) * 0x1p-24f);
    const U32x8 bits = magnitude < 0x400 ? small : magnitude < 0x7c00 ? normal : special;
    return bit_cast<F32x8>(bits | (half & 0x8000) << 16);
#endif
}

// How to read one array. Made from the (kind, table) pair of ulprit._native.codec.
struct Codec {
    Kind kind;
    Index width;
    bool swapped;
    float table[256];

    Codec(PyObject* description, const Buffer& data) : width(data.itemsize()), swapped(data.swapped()) {
        static constexpr Index widths[] = {8, 4, 2, 2, 1, 2, 4, 8, 2, 4, 8};
        int number;
        PyObject* values;
        require(PyTuple_Check(description), "a codec is a tuple");
        parse(description, "iO", &number, &values);
        require(number >= 0 && number < int(Kind::Count), "unknown kind of element");
        require(width == widths[number], "the element size does not fit the format");
        kind = Kind(number);
        if (kind == Kind::Table) std::memcpy(table, Buffer(values).dense<float>(256), sizeof table);
    }

    // Writes the values of `count` elements that lie `stride` bytes apart. T is float or double;
    // the conversion is exact unless the element has more significant bits than T.
    template <class T>
    void decode(const char* from, Index stride, Index count, T* to) const {
        switch (kind) {
            case Kind::Float64: return plain<double>(from, stride, count, to);
            case Kind::Float32: return plain<float>(from, stride, count, to);
            case Kind::Float16: return halves<load_float16>(from, stride, count, to);
            case Kind::BFloat16: return halves<load_bfloat16>(from, stride, count, to);
            case Kind::Int16: return plain<std::int16_t>(from, stride, count, to);
            case Kind::Int32: return plain<std::int32_t>(from, stride, count, to);
            case Kind::Int64: return plain<std::int64_t>(from, stride, count, to);
            case Kind::UInt16: return plain<std::uint16_t>(from, stride, count, to);
            case Kind::UInt32: return plain<std::uint32_t>(from, stride, count, to);
            case Kind::UInt64: return plain<std::uint64_t>(from, stride, count, to);
            default:
                for (Index i = 0; i < count; ++i) to[i] = table[std::uint8_t(from[i * stride])];
        }
    }

    // One stored element, in the machine's byte order.
    template <class Stored>
    ULPRIT_INLINE Stored element(const char* from) const {
        if (!swapped) return load<Stored>(from);
        char bytes[sizeof(Stored)];
        std::reverse_copy(from, from + sizeof bytes, bytes);
        return load<Stored>(bytes);
    }

   private:
    template <class Stored, class T>
    void plain(const char* from, Index stride, Index count, T* to) const {
        if (stride == Index(sizeof(Stored)) && !swapped)
            for (Index i = 0; i < count; ++i) to[i] = T(load<Stored>(from + i * sizeof(Stored)));
        else
            for (Index i = 0; i < count; ++i) to[i] = T(element<Stored>(from + i * stride));
    }

    template <F32x8 (*convert)(const void*), class T>
    void halves(const char* from, Index stride, Index count, T* to) const {
        Index i = 0;
        if (stride == 2 && !swapped)
            for (; i + 8 <= count; i += 8) {
                const F32x8 values = convert(from + 2 * i);
                if constexpr (std::is_same_v<T, float>) {
                    store(to + i, values);
                } else {
                    store(to + i, widen(F32x4{values[0], values[1], values[2], values[3]}));
                    store(to + i + 4, widen(F32x4{values[4], values[5], values[6], values[7]}));
                }
            }
        for (; i < count; i += 8) {
            const Index lanes = std::min<Index>(8, count - i);
            std::uint16_t codes[8] = {};
            for (Index lane = 0; lane < lanes; ++lane) codes[lane] = element<std::uint16_t>(from + (i + lane) * stride);
            const F32x8 values = convert(codes);
            for (Index lane = 0; lane < lanes; ++lane) to[i + lane] = values[lane];
        }
    }
};

}  // namespace ulprit
