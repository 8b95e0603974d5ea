// A warpgroup's arithmetic for T and P; see kernel.cuh. Warp w has row w of the fragments.
// Producers in a consumer's block and those of a relay both use it, and so give the same bits.
//
// All rows share one copy of the code. A copy for each has fewer branches, but then the scan's
// loops outgrow the instruction cache.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"
#include "cuda/rule/inverse.cuh"

namespace gdn::cuda::hopper {

// One row of fragments of G, times a factor for each row and the chunk's for each column.
//
// Left of the diagonal, G_ij = exp(c_i - e) exp(e - c_j), where e is c at the end of j's fragment.
// Neither part exceeds one, and a fragment then needs two exponentials in each lane instead of
// eight.
class DecayRow {
 public:
  __device__ __forceinline__ DecayRow(const ChunkFactors& factors, int row)
      : factors_(factors), gate_sum_(factors.gate_sum + row * kFragSide) {}

  __device__ __forceinline__ Frag16 left_of_diagonal(const Frag16& frag, int j,
                                                     const AlongRows<float>& factor) const {
    const float end = factors_.gate_sum[(j + 1) * kFragSide - 1];
    const AlongRows<float> later(fast_exp2(gate_sum_.at[0] - end),
                                 fast_exp2(gate_sum_.at[1] - end));
    return scaled_columns(scaled_rows(frag, factor * later),
                          factors_.by_key[ChunkFactors::kFragColumns] + j * kFragSide);
  }

  // Entries above the diagonal are left for the caller to drop.
  __device__ __forceinline__ Frag16 on_diagonal(const Frag16& frag, int j,
                                                const AlongRows<float>& factor) const {
    const AlongColumns<float> earlier(factors_.gate_sum + j * kFragSide);
    const AlongColumns<float> column(factors_.by_key[ChunkFactors::kColumns] + j * kFragSide);
    return make_frag([&](int e) {
      return frag.x[e] * (factor[e] * column[e]) * fast_exp2(gate_sum_[e] - earlier[e]);
    });
  }

 private:
  const ChunkFactors& factors_;
  AlongRows<float> gate_sum_;
};

// `Buffers` has the inputs kq, the factors, a scratch() tile and a place for each query_norm().
// The factors' vectors come filled by the gate warp.
template <class P, int kKeyFrags, bool kReversed, class Buffers>
class FactorMaker {
  using Q = InversePrecision<P>;

 public:
  // `barrier` names the warpgroup's own barrier.
  __device__ __forceinline__ FactorMaker(const ScanParams& params, int warp, int barrier)
      : params_(params), p_(params.problem), warp_(warp), barrier_(barrier) {}

  __device__ __forceinline__ bool converts_inputs() const {
    return kReversed && p_.k.dtype == DType::kFloat16;
  }

  __device__ __forceinline__ void convert_inputs(Buffers& buffers) const {
    convert_to_bfloat16<kWarpgroupThreads, 4, 2>(&buffers.kq.half[0].k);
    publish_to_async_units();
    barrier_sync(barrier_, kWarpgroupThreads);
  }

  // Starts the product of `rows` and K^T.
  __device__ __forceinline__ static void start_with_keys(Frag16 (&product)[kTileFrags],
                                                         const TileColumns<2>& rows,
                                                         const Buffers& buffers) {
    wgmma_acquire();
    start_shared_product<P, kKeyFrags>(product, rows, buffers.kq.key_columns());
    wgmma_commit();
  }

  // Over the warp, the largest of these is that of its keys' squared lengths.
  __device__ __forceinline__ float largest_square(const Frag16 (&gram)[kTileFrags]) const {
    return largest_near_diagonal(own_diagonal(gram));
  }

  // Whether the inverse needs balancing. The whole warpgroup calls this, and gets one answer.
  __device__ __forceinline__ bool needs_balancing(const Buffers& buffers,
                                                  const Frag16 (&gram)[kTileFrags]) const {
    return !p_.normalize_qk &&
           barrier_any(barrier_, kWarpgroupThreads, has_long_key(buffers, own_diagonal(gram)));
  }

  // Returns whether this warp's tokens need the inverse balanced. No other work may use
  // `inverse_barrier` until every warp has returned.
  __device__ __forceinline__ bool form_t(Buffers& buffers, const Frag16 (&gram)[kTileFrags],
                                         bool balances, int inverse_barrier) const {
    if (balances) balance_columns(buffers, gram);
    const Frag16 own = own_diagonal(gram);
    const bool is_long = has_long_key(buffers, own);
    invert(buffers, gram, own, balances, inverse_barrier);
    if (balances) undo_balance(buffers);
    if (kNeedsShifts<P> && warp_ == 0) note_ranges(buffers, balances);
    return !p_.normalize_qk && __any_sync(kAllLanes, is_long);
  }

  // With L2 norm, this and a barrier come before form_p(). It is left to warps with short rows.
  __device__ __forceinline__ void find_query_norms(Buffers& buffers) const {
    if (warp_ != 1 && warp_ != 2) return;
    const int token = (warp_ - 1) * kWarpSize + lane_id();
    float sums[2] = {};
#pragma unroll 1
    for (int half = 0; half < kKeyFrags / kTileFrags; ++half) {
#pragma unroll
      for (int column = 0; column < kTileSide; column += 8)
        add_squares(sums, buffers.kq.half[half].q.piece_at(token, column));
    }
    const float norm = norm_factor(sums[0] + sums[1]);
    buffers.query_norm(token) = norm;
    buffers.factors.query[token] *= norm;
  }

  // `scores` is Q K^T, which may still be running. A reverse chunk `with_outputs` also leaves its
  // TokenFactors for the gradient kernel.
  __device__ __forceinline__ void form_p(Buffers& buffers, Frag16 (&scores)[kTileFrags],
                                         const ChunkSource& source, int chunk,
                                         bool with_outputs) const {
    AlongRows<float> norm(1.0F, 1.0F);
    if (p_.normalize_qk) {
      norm = {buffers.query_norm(warp_ * kFragSide + row_of(0)),
              buffers.query_norm(warp_ * kFragSide + row_of(2))};
      __syncwarp();
    }
    if (kReversed && with_outputs && source.unit.first_value == 0) {
      pass_factors_on(buffers, source, chunk, norm);
      __syncwarp();
    }
    if (kReversed && lane_id() < kFragSide) {
      float& beta = buffers.factors.beta[warp_ * kFragSide + lane_id()];
      if (fabsf(beta) < kLeastAppliedBeta) beta = 1.0F;
    }
    const AlongRows<float> factor = norm * AlongRows<float>(p_.scale, p_.scale);
    wgmma_await<0>(scores);
    ChunkFactors& factors = buffers.factors;
    __half2 sizes{};
    const DecayRow decay(factors, warp_);
    const auto put = [&](int j, const Frag16& frag) {
      const Left<P> rounded = to_left<P>(frag);
      if constexpr (kNeedsShifts<P>) sizes = __hmax2(sizes, lane_sizes<1>(&rounded));
      factors.p.store(warp_, j, rounded);
    };
    scores[kTileFrags - 1] = lower_triangle(decay.on_diagonal(own_diagonal(scores), warp_, factor));
    put(warp_, scores[kTileFrags - 1]);
#pragma unroll
    for (int j = 0; j < kTileFrags - 1; ++j) {
      if (j < warp_) {
        scores[j] = decay.left_of_diagonal(scores[j], j, factor);
        put(j, scores[j]);
      } else {
        factors.p.store(warp_, j + 1, Left<P>{});
      }
    }
    if constexpr (kNeedsShifts<P>) {
      int shift = 0;
      if (!are_ordinary_scores(sizes)) shift = store_shifted(factors, scores);
      if (lane_id() == 0) factors.p_shifts[warp_] = shift;
    }
  }

 private:
  // T = (I - N)^-1. Let D hold its diagonal fragments, and W = D N the rest of each row. It is then
  // (I - W)^-1 D, and row w of Y = (I - W)^-1 follows from Y_wj = W_wj + sum over j < i < w of
  // Y_wi W_ij.
  __device__ __forceinline__ void invert(Buffers& buffers, const Frag16 (&gram)[kTileFrags],
                                         const Frag16& own, bool balances,
                                         int inverse_barrier) const {
    constexpr int kLast = kTileFrags - 1;
    const int row = warp_;
    const DecayRow decay(buffers.factors, row);
    AlongRows<float> factor(-1.0F, -1.0F);
    if (p_.normalize_qk) {
      const AlongRows<float> norm = norm_factors(diagonal_of(own));
      factor = factor * norm;
      float* mine = buffers.factors.by_key[lane_id() % ChunkFactors::kKeyVectors] + row * kFragSide;
      const AlongRows<float> product = norm * AlongRows<float>(mine);
      mine[row_of(0)] = product.at[0];
      mine[row_of(2)] = product.at[1];
      barrier_sync(barrier_, kWarpgroupThreads);
    } else if (balances) {
      factor = factor * inverse_balance(buffers, row);
    }
    if constexpr (kReversed)
      factor = factor * AlongRows<float>(buffers.factors.beta + row * kFragSide);

    // Fragments right of the diagonal are formed too, and dropped: branches would cost more.
    Tile& scratch = buffers.scratch();
#pragma unroll
    for (int j = 0; j < kLast; ++j) {
      const Left<Q> left = to_left<Q>(decay.left_of_diagonal(gram[j], j, factor));
      if (j < row) scratch.store(row, j, left);
    }
    const Frag16 diagonal = invert_unit_lower<Q>(decay.on_diagonal(own, row, factor));
    const Left<Q> d = to_left<Q>(diagonal);
    scratch.store(row, row, d);
    if (row == 0) barrier_arrive(inverse_barrier, kWarpgroupThreads);
#pragma unroll
    for (int j = 1; j < kTileFrags; ++j) {
      if (j > row) buffers.factors.t.store(row, j, Left<P>{});
    }
    buffers.factors.t.store(row, row, to_left<P>(diagonal));
    if (row == 0) return;

    Frag16 y[kLast];
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kLast; ++j)
      y[j] = multiply(d, scratch.template right<Q>(row, j < 2 ? j : min(j, row)));
    __syncwarp();
#pragma unroll
    for (int j = 0; j < kLast - 1; ++j) {
      if (j < row && row < kLast) scratch.store(row, j, to_left<Q>(y[j]));
    }
    barrier_sync(inverse_barrier, kWarpgroupThreads);

#pragma unroll
    for (int i = kLast - 1; i >= 0; --i) {
      if (i >= row) continue;
      const Left<Q> known = to_left<Q>(y[i]);
#pragma unroll
      for (int j = i - 1; j >= 0; --j) multiply_add(y[j], known, scratch.template right<Q>(i, j));
      y[i] = multiply(known, scratch.template right<Q>(i, i));
    }
#pragma unroll
    for (int j = kLast - 1; j >= 0; --j) {
      if (j < row) buffers.factors.t.store(row, j, to_left<P>(y[j]));
    }
  }

  // D waits in a fragment of the scratch tile that lies above the diagonal.
  __device__ __forceinline__ static float& balance_at(Buffers& buffers, int token) {
    return reinterpret_cast<float*>(
        &buffers.scratch().piece_at(2 * kFragSide + token / 4, 3 * kFragSide))[token % 4];
  }

  __device__ __forceinline__ bool has_long_key(const Buffers& buffers,
                                               const Frag16& diagonal_gram) const {
    const float beta = buffers.factors.beta[warp_ * kFragSide + lane_id() % kFragSide];
    return fmaxf(largest_near_diagonal(diagonal_gram), fabsf(beta)) > kLargestUnbalanced;
  }

  __device__ __forceinline__ Frag16 own_diagonal(const Frag16 (&gram)[kTileFrags]) const {
    return make_frag([&](int e) {
      return warp_ < 2 ? (warp_ == 0 ? gram[0].x[e] : gram[1].x[e])
                       : (warp_ == 2 ? gram[2].x[e] : gram[3].x[e]);
    });
  }

  // Multiplies this warp's tokens' factors of the columns of C.
  __device__ __forceinline__ void scale_columns(Buffers& buffers,
                                                const AlongRows<float>& factor) const {
    static_assert(ChunkFactors::kColumns == 2 && ChunkFactors::kFragColumns == 3);
    if (lane_id() % 4 >= 2) {
      float* mine = buffers.factors.by_key[lane_id() % 4] + warp_ * kFragSide;
      mine[row_of(0)] *= factor.at[0];
      mine[row_of(2)] *= factor.at[1];
    }
    barrier_sync(barrier_, kWarpgroupThreads);
  }

  __device__ __forceinline__ static AlongRows<float> inverse_balance(Buffers& buffers, int row) {
    return {inverse_power(balance_at(buffers, row * kFragSide + row_of(0))),
            inverse_power(balance_at(buffers, row * kFragSide + row_of(2)))};
  }

  // Puts D on the columns of C; see inverse.cuh.
  __device__ __forceinline__ void balance_columns(Buffers& buffers,
                                                  const Frag16 (&gram)[kTileFrags]) const {
    const AlongRows<float> balance = balance_of(own_diagonal(gram), kReversed);
    if (column_of(0) == 0) {
      balance_at(buffers, warp_ * kFragSide + row_of(0)) = balance.at[0];
      balance_at(buffers, warp_ * kFragSide + row_of(2)) = balance.at[1];
    }
    scale_columns(buffers, balance);
  }

  // For the consumers' choice of shifts. The warp with the shortest row has time for it.
  __device__ __forceinline__ static void note_ranges(Buffers& buffers, bool balances) {
    const int token = 2 * lane_id();
    const float* write = buffers.factors.by_key[ChunkFactors::kWrite] + token;
    buffers.factors.largest_write = warp_largest(fmaxf(fabsf(write[0]), fabsf(write[1])));
    int of_keys = 0;
    if (balances) {
      const float longer = fmaxf(balance_at(buffers, token), balance_at(buffers, token + 1));
      of_keys = max(warp_exponent(longer), 0);
    }
    buffers.factors.key_exponent = of_keys;
  }

  // Stores this warp's row of P again, with a shift, which it returns.
  __device__ __forceinline__ int store_shifted(ChunkFactors& factors,
                                               Frag16 (&scores)[kTileFrags]) const {
#pragma unroll
    for (int j = 0; j < kTileFrags - 1; ++j) scores[j] = j < warp_ ? scores[j] : Frag16{};
    const int shift = shift_of_scores<kTileFrags>(scores);
#pragma unroll
    for (int j = 0; j < kTileFrags; ++j) {
      if (j < warp_ || j == kTileFrags - 1)
        factors.p.store(warp_, min(j, warp_), to_left<P>(scaled(scores[j], power_of_two(-shift))));
    }
    return shift;
  }

  // Takes D off T, and off the factors that P shares with C.
  __device__ __forceinline__ void undo_balance(Buffers& buffers) const {
    barrier_sync(barrier_, kWarpgroupThreads);
    scale_columns(buffers, inverse_balance(buffers, warp_));
#pragma unroll 1
    for (int j = 0; j <= warp_; ++j) {
      __syncwarp();
      const Frag16 frag = to_frag(buffers.factors.t.template left<P>(warp_, j));
      __syncwarp();
      buffers.factors.t.store(warp_, j, to_left<P>(balanced<true>(frag, warp_, j, [&](int at) {
                                return balance_at(buffers, at);
                              })));
    }
  }

  // bfloat16 has the range to sum four squares at a time itself, in half the instructions. The 32
  // roundings in a row mostly cancel.
  __device__ __forceinline__ static void add_squares(float (&sums)[2], uint4 piece) {
    const uint32_t words[] = {piece.x, piece.y, piece.z, piece.w};
    if constexpr (std::is_same_v<P, BFloat16>) {
      __nv_bfloat162 squares = __float2bfloat162_rn(0.0F);
#pragma unroll
      for (const uint32_t& word : words) {
        const auto& pair = reinterpret_cast<const __nv_bfloat162&>(word);
        squares = __hfma2(pair, pair, squares);
      }
      sums[0] += __low2float(squares);
      sums[1] += __high2float(squares);
    } else {
#pragma unroll
      for (const uint32_t word : words) {
        const float2 pair = unpack<typename P::Element>(word);
        sums[0] += pair.x * pair.x;
        sums[1] += pair.y * pair.y;
      }
    }
  }

  // Two lanes of each quad take a row each.
  __device__ __forceinline__ void pass_factors_on(const Buffers& buffers, const ChunkSource& source,
                                                  int chunk,
                                                  const AlongRows<float>& query_norm) const {
    if (lane_id() % 4 >= 2) return;
    const int place = source.place_of(chunk, true);
    const int64_t record =
        int64_t{source.first_segment + place / 2} * p_.value_heads + source.unit.head;
    TokenFactors& factors = params_.factors[2 * record + place % 2];
    const bool lower = lane_id() % 2 == 1;
    const int token = warp_ * kFragSide + row_of(0) + (lower ? 8 : 0);
    // The gradient of a zero row needs its true factor.
    const auto true_factor = [](float norm) { return norm == 0 ? rsqrtf(kNormEpsilon) : norm; };
    const float beta = buffers.factors.beta[token];
    const float key_norm = true_factor(buffers.factors.by_key[ChunkFactors::kColumns][token]);
    factors.gate_sum[token] = buffers.factors.gate_sum[token];
    factors.writer[token] = beta * key_norm;
    factors.query[token] = p_.scale * true_factor(lower ? query_norm.at[1] : query_norm.at[0]);
    factors.reader[token] = fabsf(beta) < kLeastAppliedBeta ? -beta * key_norm : -key_norm;
    factors.beta[token] = beta;
  }

  const ScanParams& params_;
  const RuleProblem& p_;
  int warp_;
  int barrier_;
};

}  // namespace gdn::cuda::hopper
