#include "core/layout.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdlib>

#include "core/problem.hpp"

namespace gdn {
namespace {

int64_t element_bytes(const gdn_tensor& tensor) { return size_of(DType{tensor.dtype}); }

struct Axis {
  int64_t step = 0;  // |stride|
  int64_t last = 0;  // the highest index
};

// By rising step. Axes of length one, and those past the rank, are {0, 0}.
std::array<Axis, GDN_MAX_RANK> sorted_axes(const gdn_tensor& tensor) {
  std::array<Axis, GDN_MAX_RANK> axes;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    axes[axis] = {std::abs(tensor.strides[axis]), tensor.shape[axis] - 1};
  }
  std::sort(axes.begin(), axes.end(), [](Axis a, Axis b) { return a.step < b.step; });
  return axes;
}

// Walks from the lowest element towards the address, longest steps first.
bool holds(const gdn_tensor& tensor, ByteRange range, uintptr_t address) {
  if (address < range.lowest || address > range.highest) return false;
  int64_t remaining = static_cast<int64_t>(address - range.lowest) / element_bytes(tensor);
  const auto axes = sorted_axes(tensor);
  for (auto axis = axes.rbegin(); axis != axes.rend() && axis->step > 0; ++axis) {
    remaining -= std::min(remaining / axis->step, axis->last) * axis->step;
  }
  return remaining == 0;
}

}  // namespace

bool is_addressable(const gdn_tensor& tensor) {
  double span = 0;
  for (int axis = 0; axis < tensor.rank; ++axis) {
    span += static_cast<double>(tensor.shape[axis] - 1) *
            std::abs(static_cast<double>(tensor.strides[axis]));
  }
  return span < 0x1p56;
}

ByteRange range_of(const gdn_tensor& tensor) {
  const int64_t bytes = element_bytes(tensor);
  const auto origin = reinterpret_cast<uintptr_t>(tensor.data);
  ByteRange range{origin, origin + bytes - 1};
  for (int axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * bytes;
    (reach < 0 ? range.lowest : range.highest) += reach;
  }
  return range;
}

bool strides_nest(const gdn_tensor& tensor) {
  int64_t covered = 0;
  for (const Axis& axis : sorted_axes(tensor)) {
    if (axis.last > 0 && axis.step <= covered) return false;
    covered += axis.last * axis.step;
  }
  return true;
}

bool same_view(const gdn_tensor& a, const gdn_tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

bool plainly_overlap(const gdn_tensor& a, const gdn_tensor& b) {
  const ByteRange of_a = range_of(a);
  const ByteRange of_b = range_of(b);
  return holds(a, of_a, of_b.lowest) || holds(a, of_a, of_b.highest) ||
         holds(b, of_b, of_a.lowest) || holds(b, of_b, of_a.highest);
}

}  // namespace gdn
