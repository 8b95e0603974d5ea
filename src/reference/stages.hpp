// The five stages in float64, as gated_delta.h defines them.
#pragma once

#include <utility>

#include "reference/array.hpp"

namespace gdn::reference {

Array chunk_cumsum(const Array& g);

Array chunk_wy_matrix(const Array& k, const Array& beta, const Array& g);

// Returns w and u.
std::pair<Array, Array> recompute_w_u(const Array& k, const Array& v, const Array& beta,
                                      const Array& a, const Array& g);

// Returns h and v_new.
std::pair<Array, Array> chunk_fwd_h(const Array& k, const Array& w, const Array& u, const Array& g);

Array chunk_fwd_o(const Array& q, const Array& k, const Array& v_new, const Array& h,
                  const Array& g, double scale);

}  // namespace gdn::reference
