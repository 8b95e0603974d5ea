#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace gdn::reference {

using Shape = std::vector<int64_t>;

// A dense float64 tensor. One with no shape stands for an argument that is left out.
struct Array {
  Array() = default;

  explicit Array(Shape sizes, double value = 0) : shape(std::move(sizes)) {
    int64_t count = 1;
    for (const int64_t size : shape) count *= size;
    values.assign(count, value);
  }

  bool present() const { return !shape.empty(); }
  int64_t size() const { return std::ssize(values); }

  // Axes left out are zero, so &array(b, t, h) is a row of a [B, T, H, D] array.
  template <class... Index>
  double& operator()(Index... index) {
    return values[offset(index...)];
  }

  template <class... Index>
  const double& operator()(Index... index) const {
    return values[offset(index...)];
  }

  template <class... Index>
  int64_t offset(Index... index) const {
    std::size_t axis = 0;
    int64_t sum = 0;
    ((sum = sum * shape[axis++] + index), ...);
    for (; axis < shape.size(); ++axis) sum *= shape[axis];
    return sum;
  }

  Shape shape;
  std::vector<double> values;
};

inline Array zeros_like(const Array& array) {
  return array.present() ? Array(array.shape) : Array();
}

}  // namespace gdn::reference
