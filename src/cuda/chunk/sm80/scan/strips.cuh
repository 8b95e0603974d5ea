// How whole sequences are dealt to the thread blocks of a scan.
#pragma once

#include <algorithm>

#include "cuda/primitives/scalars.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::portable {

inline constexpr int kStateWarps = 4;
inline constexpr int kValueTile = kStateWarps * kFragSide;

// Block (row, head, tile) takes the sequences row, row + rows, and so on: at most one for each
// lane. Usually there is a row for each sequence. A batch of mostly empty ones has fewer, because
// starting a block costs more than passing a sequence by.
struct StripGrid {
  int rows;

  StripGrid(const RuleProblem& p, int device) {
    const int busy_rows = ceil_div(4 * multiprocessors(device), p.value_heads);
    const int worth = std::max(
        {ceil_div(p.batch * p.tokens, kChunk), ceil_div(p.sequences, kWarpSize), busy_rows});
    rows = std::max(p.cu_seqlens.present() ? std::min(p.sequences, worth) : p.sequences, 1);
  }

  // Bit i says that sequence row + i rows may have work. Without `writes_states`, an empty sequence
  // has none. Called by a whole warp.
  __device__ __forceinline__ static unsigned busy_sequences(const RuleProblem& p,
                                                            bool writes_states, int row, int rows) {
    const int64_t mine = row + int64_t{rows} * lane_id();
    const bool has_work = mine < p.sequences &&
                          (rows == p.sequences || (p.slots.read_slot(mine) != kNoSlot &&
                                                   (writes_states || span_of(p, mine).length > 0)));
    return __ballot_sync(kAllLanes, has_work);
  }
};

// Calls function(std::integral_constant<int, kKeyDim>) with the least kKeyDim that holds the keys.
template <class Function>
void with_padded_key_dim(int key_dim, Function function) {
  if (key_dim <= 64) return function(std::integral_constant<int, 64>{});
  if (key_dim <= 128) return function(std::integral_constant<int, 128>{});
  function(std::integral_constant<int, 256>{});
}

}  // namespace gdn::cuda::portable
