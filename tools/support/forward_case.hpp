// A problem for the whole operator, and its call.
#pragma once

#include <string>
#include <vector>

#include "reference/forward.hpp"
#include "support/call.hpp"
#include "support/compare.hpp"

namespace gdn::support {

struct ForwardSizes {
  int64_t batch = 1;
  int64_t tokens = 200;
  int64_t key_heads = 2;
  int64_t value_heads = 4;
  int64_t key_dim = 128;
  int64_t value_dim = 128;
  std::vector<int64_t> offsets{};  // cu_seqlens; empty for none
};

// Sequences of these lengths, packed with no padding.
ForwardSizes packed(const std::vector<int64_t>& lengths, ForwardSizes sizes = {});

struct ForwardCase : reference::ForwardInputs {
  // Unit q and k and Gaussian v, in `dtype`. In float32: beta a sigmoid of a Gaussian, g uniform in
  // [-0.1, -0.001], and an initial state of 0.1 times a Gaussian.
  explicit ForwardCase(gdn_dtype dtype, const ForwardSizes& sizes = {}, uint64_t seed = 1);

  // By the narrowest dtype among q, k and v.
  double tolerance() const;

  // Sizes, dtypes and whatever is not the default, in a few words.
  std::string summary() const;

  // o's dtype follows q's, and the final state is float32.
  struct {
    Format q, k, v, g, beta, initial_state, gate_parameters;
    Format cu_seqlens{GDN_INT32};
    Layout o = Layout::kDense;
    Layout final_state = Layout::kDense;
  } formats;
  bool state_v_first = false;
  bool output_final_state = true;
  bool batch_invariant = false;
};

class ForwardCall : public Call {
 public:
  ForwardCall(ForwardCase given, Target where);

  // The state is [N, HV, K, V] in either layout, and is left out if the case does not ask for it.
  reference::ForwardOutputs outputs() const;

  // Judges the outputs and the memory around every tensor.
  Verdict verify(const reference::ForwardOutputs& expected, double tolerance) const;
  Verdict verify() const { return verify(reference::forward(inputs), inputs.tolerance()); }

  ForwardCase inputs;  // rounded to their dtypes
  gdn_chunk_gated_delta_rule_args args{};
};

}  // namespace gdn::support
