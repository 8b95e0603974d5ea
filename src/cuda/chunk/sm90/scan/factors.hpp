// What a producer makes of a chunk: everything that does not depend on the state. kernel.cuh has
// the symbols.
#pragma once

#include "cuda/primitives/sm90/tile.cuh"

namespace gdn::cuda::hopper {

// In shared memory it starts on a multiple of 1,024 bytes, as its tiles need.
struct alignas(16) ChunkFactors {
  Tile t, p;

  float beta[kChunk];   // in reverse, it ends as the factor of X in d_v
  float query[kChunk];  // scale p exp(c)

  // These three are for float16; see operand_range.cuh.
  int p_shifts[kTileFrags];  // one for each row of fragments
  int key_exponent;          // of the longest key, if the inverse is balanced
  float largest_write;       // in magnitude

  float decay;  // exp(c_last)

  // The gate warp leaves r out of these, and p out of `query`; the producer multiplies them in.
  enum KeyVector {
    kRead,         // of K S
    kWrite,        // of E or X in the new state
    kColumns,      // of C and P: r beta, or in reverse r
    kFragColumns,  // kColumns times exp(e - c), where e is c at the end of the token's fragment
    kKeyVectors
  };
  alignas(16) float by_key[kKeyVectors][kChunk];
  float gate_sum[kChunk];  // c, base 2
};

// The consumers read nothing from kColumns on.
inline constexpr int kConsumedBytes =
    offsetof(ChunkFactors, by_key) + ChunkFactors::kColumns * kChunk * sizeof(float);

}  // namespace gdn::cuda::hopper
