// One warp's Q+, K+ and K- of a chunk, and its share of both Gram matrices. kernel.cuh has the
// notation.
//
// A decay exp(c_i - c_j) must be split into a factor for token i and one for token j before tensor
// cores can sum over channels. There are two ways:
//
// - *About the middle*, m = c_last / 2, they are exp(c_i - m) and exp(m - c_j). These stay within
//   2^-60 and 2^60 if no channel's gates sum to less than -83, as no bounded gates do.
// - *By halves*, the chunk is built up from blocks of 1, 2, 4 and 8 tokens, each with c summed over
//   that block alone. The pairs of two neighbours are the later one's K+ or Q+ times the earlier
//   one's K- transposed. To join them, the later one's Q+ and K+ take the earlier one's whole
//   decay, and the earlier one's K- takes the later one's. No factor exceeds one, whatever the
//   gates are.
//
// Lane 4 g + t holds tokens 2 g and 2 g + 1, and channels 8 t to 8 t + 7 of its warp's 32. It gives
// the tensor cores those tokens as rows g and 8 + g, and its channels in any fixed order.
#pragma once

#include "cuda/primitives/sm80/global_matrix.cuh"

namespace gdn::cuda::portable {

using TokenPair = Floats<kPiece>[2];

// The tokens of element e of a product.
__device__ __forceinline__ int row_token(int e) { return lane_id() / 4 * 2 + e / 2 % 2; }
__device__ __forceinline__ int column_token(int e) { return lane_id() % 4 * 4 + e % 2 * 2 + e / 4; }

// The dot products of a[0] with b[0], and of a[1] with b[1], over the warp's channels.
__device__ __forceinline__ AlongRows<float> dots(const TokenPair& a, const TokenPair& b) {
  AlongRows<float> sums(0, 0);
#pragma unroll
  for (int i = 0; i < 2 * kPiece; ++i) sums.at[i % 2] += a[i % 2].at[i / 2] * b[i % 2].at[i / 2];
  return over_quad(sums);
}

// Without kWithQueries, q is zero and no time is spent on it.
template <class P, bool kWithQueries>
class DecayedChunk {
 public:
  TokenPair query, read, write;  // Q+, K+ and K-
  Floats<kPiece> total;          // c_last / 2, base 2
  Frag16 pairs;                  // gram(K, K) below the diagonal, and P^T from the diagonal up

  __device__ __forceinline__ DecayedChunk(const TokenPair& q, const TokenPair& k,
                                          const TokenPair& g) {
    constexpr float kWidest = 60;
    const AlongRows<float> diagonal = kWithQueries ? dots(q, k) : AlongRows(0.0F, 0.0F);
    float centred[kPiece];  // c - m of the second token, base 2
    float widest = 0;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) centred[i] = total.at[i] = half_sum(g, i);
#pragma unroll
    for (int size = 2; size < kFragSide; size *= 2) {
      const float sign = (row_token(0) & size) != 0 ? 1.0F : -1.0F;
#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const float other = __shfl_xor_sync(kAllLanes, total.at[i], 2 * size);
        centred[i] += sign * other;
        total.at[i] += other;
      }
    }
#pragma unroll
    for (const float sum : total.at) widest = fmaxf(widest, fabsf(sum));
    if (__all_sync(kAllLanes, widest <= kWidest)) {
      form_about_middle(q, k, g, centred);
    } else {
      form_by_halves(q, k, g);
    }
    pairs = make_frag([&](int e) {
      return e / 2 % 2 == e / 4 && row_token(e) == column_token(e) ? diagonal[e] : pairs.x[e];
    });
  }

 private:
  __device__ __forceinline__ static float half_sum(const TokenPair& g, int i) {
    return kLog2E / 2 * (g[0].at[i] + g[1].at[i]);
  }

  // Half of the warp's channels, of `later` where `is_later` and else of `earlier`.
  __device__ __forceinline__ static Left<P> operand(bool is_later, const TokenPair& later,
                                                    const TokenPair& earlier, int half) {
    return to_left<P>(make_frag([&](int e) {
      const int row = e / 2 % 2, i = half * 4 + e / 4 * 2 + e % 2;
      const float first = later[row].at[i], second = earlier[row].at[i];
      return is_later ? first : second;
    }));
  }

  __device__ __forceinline__ void form_about_middle(const TokenPair& q, const TokenPair& k,
                                                    const TokenPair& g,
                                                    const float (&centred)[kPiece]) {
#pragma unroll
    for (int at = 0; at < 2 * kPiece; ++at) {
      const int row = at % 2, i = at / 2;
      const float exponent = row == 1 ? centred[i] : centred[i] - kLog2E * g[1].at[i];
      const float down = fast_exp2(exponent);
      query[row].at[i] = q[row].at[i] * down;
      read[row].at[i] = k[row].at[i] * down;
      write[row].at[i] = k[row].at[i] * fast_exp2(-exponent);
    }
    // The other triangle of each product may hold anything, so it is dropped by selection.
    Frag16 of_keys{}, of_queries{};
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Left<P> writers = operand(false, read, write, half);
      multiply_add(of_keys, operand(true, read, write, half), transposed(writers));
      if (kWithQueries)
        multiply_add(of_queries, writers, transposed(operand(true, query, write, half)));
    }
    pairs = make_frag(
        [&](int e) { return row_token(e) > column_token(e) ? +of_keys.x[e] : +of_queries.x[e]; });
#pragma unroll
    for (int at = 0; at < 2 * kPiece; ++at) {
      const int row = at % 2, i = at / 2;
      const float middle = fast_exp2(total.at[i]);
      query[row].at[i] *= middle;
      read[row].at[i] *= middle;
      write[row].at[i] *= middle;
    }
  }

  __device__ __forceinline__ void form_by_halves(const TokenPair& q, const TokenPair& k,
                                                 const TokenPair& g) {
    // The first block of two tokens lies within a lane.
    AlongRows<float> across(0, 0);  // the pair's entries of P and of gram(K, K)
    float whole[kPiece];            // the block's decay
#pragma unroll
    for (int i = 0; i < kPiece; ++i) {
      const float earlier = fast_exp2(kLog2E * g[0].at[i]);
      const float later = fast_exp2(kLog2E * g[1].at[i]);
      whole[i] = earlier * later;
      write[0].at[i] = k[0].at[i] * later;
      write[1].at[i] = k[1].at[i];
      across.at[0] += q[1].at[i] * write[0].at[i];
      across.at[1] += k[1].at[i] * write[0].at[i];
      query[0].at[i] = q[0].at[i] * earlier;
      read[0].at[i] = k[0].at[i] * earlier;
      query[1].at[i] = q[1].at[i] * whole[i];
      read[1].at[i] = k[1].at[i] * whole[i];
    }
    across = over_quad(across);
    pairs = make_frag([&](int e) { return across[e]; });

    // Each size sets all entries outside its diagonal blocks. Those that are not yet right, because
    // their blocks are not about to be joined, are set again by a larger size. One product gives
    // the pairs of K below the diagonal, and those of Q above it.
#pragma unroll 1
    for (int size = 2; size < kFragSide; size *= 2) {
      const bool is_later = (row_token(0) & size) != 0;
      Frag16 product{};
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        multiply_add(product, operand(is_later, read, write, half),
                     transposed(operand(is_later, query, write, half)));
      }
      pairs = make_frag([&](int e) {
        return (row_token(e) ^ column_token(e)) < size ? +pairs.x[e] : +product.x[e];
      });

#pragma unroll
      for (int i = 0; i < kPiece; ++i) {
        const float decay = __shfl_xor_sync(kAllLanes, whole[i], 2 * size);
        whole[i] *= decay;
#pragma unroll
        for (int row = 0; row < 2; ++row) {
          query[row].at[i] = is_later ? query[row].at[i] * decay : query[row].at[i];
          read[row].at[i] = is_later ? read[row].at[i] * decay : read[row].at[i];
          write[row].at[i] = is_later ? write[row].at[i] : write[row].at[i] * decay;
        }
      }
    }
  }
};

}  // namespace gdn::cuda::portable
