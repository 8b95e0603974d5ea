#pragma once

#include "core/float_formats.hpp"
#include "core/problem.hpp"

namespace gdn::cpu {

// Calls visit(format) with the format of a floating-point dtype.
template <class Visit>
[[gnu::always_inline]] inline void with_format(DType dtype, Visit visit) {
  if (dtype == DType::kBFloat16) return visit(BFloat16{});
  if (dtype == DType::kFloat16) return visit(Float16{});
  visit(Float32{});
}

// One element of a parameter's gradient, if that is wanted.
inline void store_parameter(const View<1>& view, int index, double value) {
  if (!view.present()) return;
  with_format(view.dtype, [&]<class Format>(Format) {
    static_cast<typename Format::Storage*>(view.data)[view.offset(index)] =
        Format::encode(static_cast<float>(value));
  });
}

}  // namespace gdn::cpu
