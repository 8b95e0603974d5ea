// What the forward pass and the reverse scan share: a block that carries a strip of one
// sequence and head through its chunks, in either order.
//
// With c the running sum of the gate in a chunk, G_ij = exp(c_i - c_j) for i >= j, r and p the
// factors that normalise keys and queries, and * the elementwise product, each chunk has two square
// matrices. This P lacks the factor beta r of docs/algorithm.md, which the residuals take instead.
//
//   C = strict_lower(r K K^T r * G)        T = (I + C beta)^-1  or  (I + beta C)^-1
//   P = scale p Q K^T * G
//
// The warps work on different chunks and meet at one barrier after each step:
//
//   warps   in step n
//   7       loads the keys of chunk n + kBuffers - 1, and values; stores the outputs of chunk n - 1
//   6       T for chunk n, from C beta; then loads that later chunk's queries and gates
//   4       C beta for chunk n + 1
//   5       P for chunk n + 1
//   0 - 3   take the transposed state through chunk n, 16 value columns each, or 32 in a wide strip
//
// Warps 0 to 3 need T only after their first product, and wait for it at a second barrier.
//
// A wide strip forms T and P half as often, and its warps use each operand that they read from
// shared memory twice. Both widths give the same bits.
//
// Chunks here are 32 or 16 tokens, which lets one warp invert alone and several buffers fit 99 KB.
#pragma once

#include "core/saved_layout.hpp"
#include "cuda/chunk/sm80/scan/strips.cuh"
#include "cuda/chunk/sm80/transfer.cuh"
#include "cuda/primitives/sm80/swizzled_tile.cuh"
#include "cuda/rule/gates.cuh"
#include "cuda/rule/inverse.cuh"
#include "cuda/rule/operand_range.cuh"
#include "cuda/rule/state_rows.cuh"

namespace gdn::cuda::portable {

inline constexpr int kPipelineThreads = 8 * kWarpSize;

enum PipelineWarp { kGramWarp = kStateWarps, kScoreWarp, kGateLoader };

// Which side of C beta is on.
enum class BetaSide { kRows, kColumns };

// Each state warp has kRows fragments of value columns. `Extra` joins the pipeline in shared
// memory.
template <class P, int kKeyDim, int kRows, class Extra>
class ChunkPipeline {
  static constexpr bool kTwoPlanes = P::kPlanes == 2;
  static constexpr int kBuffers = !kTwoPlanes ? 4 : kKeyDim > 128 ? 2 : 3;
  // Only the state warps read the values, which can therefore come a step after the keys.
  static constexpr int kValueLag = kBuffers > 2 ? 1 : 0;
  enum Barrier { kStep = 1, kLoaded, kInverted };
  static constexpr int kInvertedThreads = (kStateWarps + 1) * kWarpSize;
  using Sum = GateSum<P>;
  using Q = InversePrecision<P>;

 public:
  static constexpr int kColumns = kRows * kValueTile;
  static constexpr int kTokens = kTwoPlanes || kKeyDim > 128 ? 16 : 32;
  static constexpr int kTokenFrags = kTokens / kFragSide;

  using Keys = SwizzledTile<P, kTokens, kKeyDim>;
  // V, or dO in the reverse scan. 16-bit outputs take its place, and a loader stores them.
  using Values = SwizzledTile<P, kTokens, kColumns>;

  // The fragments of a lower triangular matrix.
  struct Triangle {
    StoredFrag<P> frags[kTokenFrags * (kTokenFrags + 1) / 2];

    __device__ __forceinline__ StoredFrag<P>& operator()(int i, int j) { return frags[i + j]; }
  };

  struct Inputs {
    Keys q, k;
    Sum gate_sum[kTokens];  // c, base 2
    float beta[kTokens];
  };

  // -C beta or -beta C, in the registers of the warp that inverts.
  struct Lower {
    float2 diagonal[kTokenFrags][3][kWarpSize];  // without the top right quarter
    alignas(16) Right<Float16> corner[kWarpSize];
  };

  struct Factors {
    union {
      Lower lower;
      Triangle t;
    };
    Triangle p;
    float balance[kTokens];  // D of inverse.cuh, if `is_balanced`
    bool is_balanced;
    alignas(16) float key_norm[kTokens];  // r
    float gain[kTokens];                  // beta r
    float read[kTokens];                  // r exp(c)
    float query_norm[kTokens];            // p
    float query[kTokens];                 // scale p exp(c)
    float write[kTokens];                 // exp(c_last - c)
    float decay;                          // exp(c_last)
    // For float16; see operand_range.cuh.
    int key_exponent, p_shift;
    float largest_gain;
  };

  struct Shared {
    Inputs inputs[kBuffers];
    Values values[kBuffers - kValueLag];
    Factors factors[2];
    Extra extra;
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);

  __device__ __forceinline__ static Inputs& inputs(uint32_t step) {
    return shared_storage<Shared>().inputs[step % kBuffers];
  }
  __device__ __forceinline__ static Values& values(uint32_t step) {
    return shared_storage<Shared>().values[step % (kBuffers - kValueLag)];
  }
  __device__ __forceinline__ static Factors& factors(uint32_t step) {
    return shared_storage<Shared>().factors[step % 2];
  }

  __device__ __forceinline__ static Extra& extra() { return shared_storage<Shared>().extra; }

  __device__ __forceinline__ static void end_step() { barrier_sync(kStep, kPipelineThreads); }

  __device__ __forceinline__ static void await_t() { barrier_sync(kInverted, kInvertedThreads); }

  // A state warp calls this once, and then await_t() and end_step() for each chunk.
  __device__ __forceinline__ static void await_first_chunk() {
    if constexpr (kBuffers > 2) end_step();
    end_step();
  }

  // The whole work of a state warp that has no columns.
  __device__ __forceinline__ static void idle_warp(int steps) {
    await_first_chunk();
    for (int step = 0; step < steps; ++step) {
      await_t();
      end_step();
    }
  }

  // A loader's whole work. load(n) fills its part of inputs(n). The loader that has the values also
  // calls load_values(n) to fill values(n), and store(n) once the state warps have left them.
  // The other one inverts.
  template <class Load, class LoadValues, class Store>
  __device__ __forceinline__ static void loader_warp(int steps, bool has_values, Load load,
                                                     LoadValues load_values, Store store) {
    // Step -1 prepares the first chunk; step -2, if there are buffers for it, loads it.
#pragma unroll 1
    for (int ahead = 0;; ++ahead) {
      const int step = ahead - (kBuffers - 1);
      if (!has_values && step >= 0 && step < steps) invert(factors(step));
      if (ahead < steps) load(ahead);
      if (has_values && step > 0) store(step - 1);
      if (step == steps) return;
      if (const int next = ahead - kValueLag; has_values && next >= 0 && next < steps)
        load_values(next);
      commit_copies();
      wait_for_copies<(kBuffers > 3 ? kBuffers - 3 : 0)>();
      await_loads_of_this_step();
      if (step >= -2) end_step();
    }
  }

  // The whole work of warp 4 or 5; prepare(n) fills its part of factors(n).
  template <class Function>
  __device__ __forceinline__ static void prepare_warp(int steps, Function prepare) {
    if constexpr (kBuffers > 2) end_step();
    for (int ahead = 0; ahead <= steps; ++ahead) {
      await_loads_of_this_step();
      if (ahead < steps) prepare(ahead);
      end_step();
    }
  }

  // Each lane brings one token's gates.
  __device__ __forceinline__ static void store_gates(Inputs& in, float log2_decay, float beta) {
    const Sum sum = warp_running_sum<Sum>(log2_decay);
    if (lane_id() < kTokens) {
      in.gate_sum[lane_id()] = sum;
      in.beta[lane_id()] = beta;
    }
  }

  // Fills lower, balance, key_norm, gain and read.
  template <BetaSide kSide>
  __device__ __forceinline__ static void form_lower(const RuleProblem& p, const Inputs& in,
                                                    Factors& out) {
    Frag16 gram[kTokenFrags][kTokenFrags] = {};
    multiply_tiles<1>(gram, in.k, in.k);
    float largest = fabsf(in.beta[lane_id() % kTokens]);
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
      largest = fmaxf(largest, largest_near_diagonal(gram[i][i]));
      const auto norm =
          p.normalize_qk ? norm_factors(diagonal_of(gram[i][i])) : AlongRows(1.F, 1.F);
      norm.store(out.key_norm + i * kFragSide);
      (norm * AlongRows<float>(in.beta + i * kFragSide)).store(out.gain + i * kFragSide);
    }
    const bool balances =
        !kTwoPlanes && __any_sync(kAllLanes, !p.normalize_qk & (largest > kLargestUnbalanced));
    if (balances) balance<kSide>(gram, out);
    if (lane_id() == 0) out.is_balanced = balances;
    __syncwarp();

    const float* of_rows = kSide == BetaSide::kRows ? out.gain : out.key_norm;
    const float* of_columns = kSide == BetaSide::kRows ? out.key_norm : out.gain;
    const auto negated_lower = [&](int i, int j) {
      const auto factor = AlongRows<float>(of_rows + i * kFragSide) * AlongRows(-1.F, -1.F);
      return scaled_columns(decayed(gram[i][j], in, i, j, factor), of_columns + j * kFragSide);
    };
    Frag16 diagonal[kTokenFrags];
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) diagonal[i] = negated_lower(i, i);
    if constexpr (kTokenFrags == 2)
      out.lower.corner[lane_id()] = to_right(to_left<Q>(negated_lower(1, 0)));
#pragma unroll
    for (int i = 0; i < 3 * kTokenFrags; ++i) {
      const float* pair = diagonal[i / 3].x + (i % 3 == 2 ? 6 : i % 3 * 2);
      out.lower.diagonal[i / 3][i % 3][lane_id()] = {pair[0], pair[1]};
    }
    const int token = lane_id() % kTokens;
    if constexpr (kNeedsShifts<P>) {
      const int key_exponent = balances ? max(warp_exponent(out.balance[token]), 0) : 0;
      const float largest_gain = warp_largest(fabsf(out.gain[token]));
      if (lane_id() == 0) out.key_exponent = key_exponent;
      if (lane_id() == 0) out.largest_gain = largest_gain;
    }
    if (lane_id() < kTokens)
      out.read[token] = out.key_norm[token] * fast_exp2(static_cast<float>(in.gate_sum[token]));
  }

  // Fills p, query_norm and query.
  __device__ __forceinline__ static void form_p(const RuleProblem& p, const Inputs& in,
                                                Factors& out) {
    Frag16 scores[kTokenFrags][kTokenFrags] = {};
    Frag16 squares[kTokenFrags][kTokenFrags] = {};
    if (p.normalize_qk) multiply_tiles<0>(squares, in.q, in.q);
    multiply_tiles<1>(scores, in.q, in.k);
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
      const auto norm =
          p.normalize_qk ? norm_factors(diagonal_of(squares[i][i])) : AlongRows(1.F, 1.F);
      norm.store(out.query_norm + i * kFragSide);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const Frag16 frag = decayed(scores[i][j], in, i, j, norm * AlongRows(p.scale, p.scale));
        scores[i][j] = j < i ? frag : lower_triangle(frag);
      }
    }
    float factor = 1.0F;
    if constexpr (kNeedsShifts<P>) {
      const int shift = shift_of_scores<kTokenFrags * kTokenFrags>(scores[0]);
      if (lane_id() == 0) out.p_shift = shift;
      factor = power_of_two(-shift);
    }
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) out.p(i, j).store(scaled(scores[i][j], factor));
    }
    __syncwarp();
    if (const int token = lane_id(); token < kTokens) {
      const float from_start = fast_exp2(static_cast<float>(in.gate_sum[token]));
      out.query[token] = p.scale * out.query_norm[token] * from_start;
    }
  }

  // Fills write and decay.
  __device__ __forceinline__ static void form_decays(const Inputs& in, Factors& out) {
    if (const int token = lane_id(); token < kTokens) {
      const Sum last = in.gate_sum[kTokens - 1];
      out.write[token] = fast_exp2(static_cast<float>(last - in.gate_sum[token]));
      if (token == 0) out.decay = fast_exp2(static_cast<float>(last));
    }
  }

  // A token multiplies the state by exp(g) (I - beta k k^T), whose norm is at most
  // exp(g) max(1, |1 - beta |k|^2|). The lanes' results add up to log2 of the chunk's product of
  // those. The reverse scan multiplies by the transposes.
  __device__ __forceinline__ static float gain_bound(const RuleProblem& p, const Inputs& in) {
    float square = 1.0F;
    if (!p.normalize_qk) {
      Frag16 gram[kTokenFrags][kTokenFrags] = {};
      multiply_tiles<0>(gram, in.k, in.k);
#pragma unroll
      for (int i = 0; i < kTokenFrags; ++i) {
        const AlongRows<float> diagonal = diagonal_of(gram[i][i]);
        if (lane_id() % 4 / 2 == i) square = lane_id() % 2 == 0 ? diagonal.at[0] : diagonal.at[1];
      }
    }
    const int token = lane_id() % 4 * 8 + lane_id() / 4;
    const float stretch = token < kTokens ? fabsf(1.0F - in.beta[token] * square) : 0.0F;
    return (stretch <= 1.0F ? 0.0F : __log2f(stretch)) +
           (token == 0 ? static_cast<float>(in.gate_sum[kTokens - 1]) : 0.0F);
  }

 private:
  // Replaces lower with t, and tells the state warps.
  __device__ __forceinline__ static void invert(Factors& factors) {
    Frag16 t[kTokenFrags][kTokenFrags];
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
      const auto& quarters = factors.lower.diagonal[i];
      const float2 top = quarters[0][lane_id()];
      const float2 left = quarters[1][lane_id()];
      const float2 right = quarters[2][lane_id()];
      t[i][i] = {{top.x, top.y, left.x, left.y, 0, 0, right.x, right.y}};
    }
    const Right<Float16> corner =
        kTokenFrags == 2 ? factors.lower.corner[lane_id()] : Right<Float16>{};
    const bool is_balanced = !kTwoPlanes && factors.is_balanced;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) t[i][i] = invert_unit_lower<Q>(t[i][i]);
    if constexpr (kTokenFrags == 2) {
      const Frag16 partial = multiply(to_left<Q>(t[1][1]), corner);
      t[1][0] = multiply(to_left<Q>(partial), to_right(to_left<Q>(t[0][0])));
    }
    if (is_balanced) rebalance<true>(t, factors);
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j) factors.t(i, j).store(t[i][j]);
    }
    barrier_arrive(kInverted, kInvertedThreads);
  }

  template <bool kUndo>
  __device__ __forceinline__ static void rebalance(Frag16 (&frags)[kTokenFrags][kTokenFrags],
                                                   const Factors& factors) {
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i) {
#pragma unroll
      for (int j = 0; j <= i; ++j)
        frags[i][j] =
            balanced<kUndo>(frags[i][j], i, j, [&](int at) { return factors.balance[at]; });
    }
  }

  // Finds D, and balances the Gram matrix.
  template <BetaSide kSide>
  __device__ __forceinline__ static void balance(Frag16 (&gram)[kTokenFrags][kTokenFrags],
                                                 Factors& out) {
#pragma unroll
    for (int i = 0; i < kTokenFrags; ++i)
      balance_of(gram[i][i], kSide == BetaSide::kRows).store(out.balance + i * kFragSide);
    __syncwarp();
    rebalance<false>(gram, out);
  }

  // With two buffers, a chunk is prepared in the step that loads it.
  __device__ __forceinline__ static void await_loads_of_this_step() {
    if constexpr (kBuffers == 2) barrier_sync(kLoaded, 4 * kWarpSize);
  }

  // Fragment (i, j) of a product, times G and a factor for each row. Entries above the diagonal are
  // left for the caller to drop.
  __device__ __forceinline__ static Frag16 decayed(const Frag16& product, const Inputs& in, int i,
                                                   int j, const AlongRows<float>& factor) {
    const AlongRows<Sum> later(in.gate_sum + i * kFragSide);
    const AlongColumns<Sum> earlier(in.gate_sum + j * kFragSide);
    return make_frag([&](int e) {
      return product.x[e] * factor[e] * fast_exp2(static_cast<float>(later[e] - earlier[e]));
    });
  }

  // The fragments of a b^T from the diagonal to kBand below it.
  template <int kBand>
  __device__ __forceinline__ static void multiply_tiles(Frag16 (&product)[kTokenFrags][kTokenFrags],
                                                        const Keys& a, const Keys& b) {
#pragma unroll
    for (int column = 0; column < kKeyDim; column += kFragSide) {
      Right<P> right[kTokenFrags];
#pragma unroll
      for (int i = 0; i < kTokenFrags; ++i) {
        const Left<P> left = a.left(i * kFragSide, column);
        right[i] = b.right_transposed(i * kFragSide, column);
#pragma unroll
        for (int j = max(i - kBand, 0); j <= i; ++j) multiply_add(product[i][j], left, right[j]);
      }
    }
  }
};

}  // namespace gdn::cuda::portable
