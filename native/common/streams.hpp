// Storing past the cache, which spares reading each line of an array before it is written.
#pragma once
#include <algorithm>

#include "common/binding.hpp"
#include "common/simd.hpp"

namespace ulprit {

// An array of so many bytes would not stay in the cache anyway.
constexpr Index kStreamsFrom = 1 << 24;

ULPRIT_INLINE void copy(const void* from, void* to, Index size, [[maybe_unused]] bool streams) {
    const char* source = static_cast<const char*>(from);
    char* target = static_cast<char*>(to);
    Index at = 0;
#if defined(__AVX2__)
    if (streams) {
        at = std::min<Index>(size, -reinterpret_cast<std::uintptr_t>(to) % 16);
        if (at) std::memcpy(target, source, at);
        for (; at + 16 <= size; at += 16)
            _mm_stream_si128(reinterpret_cast<__m128i*>(target + at), load<__m128i>(source + at));
    }
#endif
    if (at < size) std::memcpy(target + at, source + at, size - at);
}

// Before another thread reads them.
ULPRIT_INLINE void finish_streams() {
#if defined(__AVX2__)
    _mm_sfence();
#endif
}

}  // namespace ulprit
