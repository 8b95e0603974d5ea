// The causal convolution, the gated RMSNorm and their gradients, in float64.
#pragma once

#include "reference/serving.hpp"

namespace gdn::reference {

enum class Activation { kNone, kSilu, kSigmoid };

// As gdn_causal_conv1d_args describes them.
struct ConvInputs {
  Array x, weight, bias, initial_state, cu_seqlens;
  Slots slots;
  Activation activation = Activation::kSilu;
};

// The result's o is y. final_state is what that tensor holds before the call, and may be left out.
Served convolve(const ConvInputs& inputs, Array final_state);

// Each is left out if its input is.
struct ConvGradients {
  Array x, weight, bias, initial_state;
};

// d_final_state may be left out.
ConvGradients convolve_backward(const ConvInputs& inputs, const Array& d_y,
                                const Array& d_final_state);

// As gdn_gated_rms_norm_args describes them.
struct NormInputs {
  Array x, z, weight;
  std::optional<float> epsilon;
  Activation activation = Activation::kSilu;
};

Array normalize(const NormInputs& inputs);

struct NormGradients {
  Array x, z, weight;
};

NormGradients normalize_backward(const NormInputs& inputs, const Array& d_y);

}  // namespace gdn::reference
