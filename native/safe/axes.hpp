// Walking some of an array's axes in row-major order, whatever their strides.
#pragma once
#include <algorithm>
#include <vector>

#include "common/binding.hpp"

namespace ulprit::safe {

class Axes {
   public:
    Index size = 1;
    Index length = 1, stride = 0;  // of the innermost axis, after merging those that continue each other

    // The axes [first, last) of `array`.
    Axes(const Buffer& array, int first, int last) : stride(array.itemsize()) {
        for (int axis = first; axis < last; ++axis) {
            const Index n = array.shape(axis), step = array.stride(axis);
            if (n == 1) continue;
            const bool merges = length == 1 || stride == n * step;
            if (!merges) outer_.insert(outer_.begin(), {length, stride});
            length = merges ? length * n : n;
            stride = step;
            size *= n;
        }
    }

    // The distance in bytes from the first element to the element numbered `index`.
    Index offset(Index index) const {
        if (outer_.empty()) return index * stride;
        Index bytes = index % length * stride;
        index /= length;
        for (const auto& [n, step] : outer_) {
            bytes += index % n * step;
            index /= n;
        }
        return bytes;
    }

    // Calls visit(offset, index, count) for the elements [start, stop), in evenly spaced runs of at most `limit`.
    template <class Visit>
    void runs(Index start, Index stop, Index limit, const Visit& visit) const {
        while (start < stop) {
            const Index left = outer_.empty() ? limit : std::min(limit, length - start % length);
            const Index count = std::min(left, stop - start);
            visit(offset(start), start, count);
            start += count;
        }
    }

   private:
    std::vector<std::pair<Index, Index>> outer_;  // (length, stride), from the inside out
};

}  // namespace ulprit::safe
