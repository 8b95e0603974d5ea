// From a chunk's Gram matrices to T, P and the factors of its tokens. kernel.cuh has the notation.
#pragma once

#include "cuda/chunk/sm80/channel/sides.cuh"
#include "cuda/chunk/sm80/scan/kernel.cuh"

namespace gdn::cuda::portable {

inline constexpr int kTeamWarps = 4;

// What each warp of a team has summed over its channels, and beta.
struct alignas(16) GramShares {
  // gram(K, K) below the diagonal, and P^T from the diagonal up. Rows are padded for the banks.
  float pairs[kTeamWarps][kFragSide][kFragSide + 8];
  float squares[kSides * kFragSide][kTeamWarps];  // |k|^2 and |q|^2
  float beta[kFragSide];
};

// A number for each token, where tokens are a fragment's columns.
struct alignas(16) TokenFactor {
  float at[4];

  __device__ __forceinline__ float operator[](int e) const { return at[e % 2 + e / 4 * 2]; }
};

__device__ __forceinline__ Frag16 operator*(const Frag16& frag, const TokenFactor& factor) {
  return make_frag([&](int e) { return frag.x[e] * factor[e]; });
}

template <class P>
struct alignas(16) ChunkFactors {
  Right<P> t, p;                      // transposed in the forward pass
  TokenFactor key_norm, beta, query;  // r, beta and scale p
  float norm;                         // r or p, by Side
};

// Beta is on the columns in the forward pass, and on the rows in the reverse scan.
template <class P, BetaSide kSide>
__device__ __forceinline__ ChunkFactors<P> form_factors(const RuleProblem& p,
                                                        const GramShares& shares) {
  ChunkFactors<P> out;
  const float4 squares = *reinterpret_cast<const float4*>(shares.squares[lane_id()]);
  const float square = (squares.x + squares.y) + (squares.z + squares.w);
  out.norm = p.normalize_qk ? rsqrtf(square + kNormEpsilon) : 1.0F;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int token = column_of(i + i / 2 * 2);
    out.key_norm.at[i] = from_lane_of(out.norm, kKeys, token);
    out.query.at[i] = p.scale * from_lane_of(out.norm, kQueries, token);
    out.beta.at[i] = shares.beta[token];
  }

  Frag16 pairs;
#pragma unroll
  for (int warp = 0; warp < kTeamWarps; ++warp) {
    const AlongColumns<float> upper(shares.pairs[warp][row_of(0)]);
    const AlongColumns<float> lower(shares.pairs[warp][row_of(2)]);
    pairs = make_frag([&](int e) {
      const float share = e / 2 % 2 == 0 ? upper[e] : lower[e];
      return warp == 0 ? share : pairs.x[e] + share;
    });
  }
  const Left<P> p_transposed =
      to_left<P>(make_frag([&](int e) { return below_diagonal(e) ? 0 : pairs.x[e]; }));

  // Two planes have float32's range, so no key is too long for the inverse.
  constexpr bool kOnRows = kSide == BetaSide::kRows;
  AlongRows<float> of_rows(-from_lane_of(out.norm, kKeys, row_of(0)),
                           -from_lane_of(out.norm, kKeys, row_of(2)));
  if constexpr (kOnRows) of_rows = of_rows * AlongRows<float>(shares.beta);
  const Left<P> t = to_left<P>(invert_unit_lower<Bf16x2>(make_frag([&](int e) {
    return pairs.x[e] * of_rows[e] * (kOnRows ? out.key_norm[e] : out.key_norm[e] * out.beta[e]);
  })));
  out.t = kOnRows ? to_right(t) : transposed(t);
  out.p = kOnRows ? transposed(p_transposed) : to_right(p_transposed);
  return out;
}

// Every lane's ChunkFactors, in shared memory.
template <class P>
class StoredFactors {
 public:
  __device__ __forceinline__ void store(const ChunkFactors<P>& factors) {
    lanes_[lane_id()].factors = factors;
  }
  __device__ __forceinline__ ChunkFactors<P> load() const { return lanes_[lane_id()].factors; }

 private:
  struct {
    ChunkFactors<P> factors;
    uint4 padding;  // puts eight lanes in different banks
  } lanes_[kWarpSize];
};

}  // namespace gdn::cuda::portable
