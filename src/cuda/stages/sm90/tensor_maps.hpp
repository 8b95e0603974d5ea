// Tensor maps of the stages' float32 tokens. chunk/sm90/tensor_maps.cu defines them.
#pragma once

#include <cuda.h>

#include "core/problem.hpp"

namespace gdn::cuda::hopper {

bool tokens_suit_tma(const View<4>& view, const StageShape& shape);

// The axes are (column, token, head, batch), and a box is a chunk of `box_columns`. Its rows are
// swizzled if they are 128 bytes.
CUtensorMap map_floats(const View<4>& view, const StageShape& shape, int columns, int box_columns);

}  // namespace gdn::cuda::hopper
