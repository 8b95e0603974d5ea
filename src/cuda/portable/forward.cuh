// The whole forward pass in one mma.sync kernel, with no workspace.
//
// With c the running sum of the gate in a chunk, G_ij = exp(c_i - c_j) for i >= j, and r and p the
// factors that normalise keys and queries:
//
//   T = r (I + strict_lower(beta r K K^T r . G))^-1 beta        P = scale p Q K^T . G
//   U = T (V - r exp(c) K S)
//   O = scale p exp(c) Q S + P U
//   S = exp(c_last) S + K^T exp(c_last - c) U
//
// A block takes 64 value columns of one sequence and head. Its warps work on different chunks and
// meet at one barrier after each step:
//
//   warps   in step n
//   6, 7    load chunk n + kStages - 1 and its gates
//   4       T for chunk n + 1
//   5       P for chunk n + 1
//   0 - 3   U, O and S for chunk n, transposed, 16 value columns each
//
// Chunks here are 32 or 16 tokens, which lets one warp invert alone and several stages fit 99 KB.
#pragma once

#include <algorithm>

#include "cuda/common/gates.cuh"
#include "cuda/common/inverse.cuh"
#include "cuda/common/padding.cuh"
#include "cuda/common/state_rows.cuh"
#include "cuda/portable/forward.hpp"
#include "cuda/portable/shared_tile.cuh"

namespace gdn::cuda::portable {

template <class P, int kKeyDim>
class Forward {
  using Element = typename P::Element;
  static constexpr bool kSplit = P::kPlanes == 2;
  static constexpr int kTokens = kSplit || kKeyDim > 128 ? 16 : 32;
  static constexpr int kTokenBlocks = kTokens / kBlock;
  static constexpr int kKeyBlocks = kKeyDim / kBlock;
  static constexpr int kStages = !kSplit ? 4 : kKeyDim > 128 ? 2 : 3;
  static constexpr int kStateWarps = 4;
  enum Barrier { kStep = 1, kLoaded };

  // After a run of strong gates, float32 sums are too coarse for float32 results.
  using GateSum = std::conditional_t<kSplit, double, float>;

  struct Inputs {
    SharedTile<P, kTokens, kKeyDim> q, k;
    SharedTile<P, kTokens, kStateWarps * kBlock> v;
    GateSum gate_sum[kTokens];  // c, base 2
    float beta[kTokens];
  };

  struct Factors {
    SharedTile<P, kTokens, kTokens> t, p;
    float key_norm[kTokens];  // r
    float read[kTokens];      // r exp(c)
    float query[kTokens];     // scale p exp(c)
    float write[kTokens];     // exp(c_last - c)
    float decay;              // exp(c_last)
  };

 public:
  static constexpr int kThreads = 8 * kWarpSize;
  static constexpr int kValueTile = kStateWarps * kBlock;

  struct Shared {
    Inputs inputs[kStages];
    Factors factors[2];
  };
  static_assert(sizeof(Shared) <= 99 * 1024);

  __device__ __forceinline__ explicit Forward(const ForwardParams& params)
      : params_(params), p_(params.problem), shared_(shared_storage<Shared>()) {
    const int tiles = ceil_div(p_.value_dim, kValueTile);
    first_value_ = blockIdx.x % tiles * kValueTile;
    head_ = blockIdx.x / tiles % p_.value_heads;
    sequence_ = blockIdx.x / tiles / p_.value_heads;
    span_ = sequence_ < p_.sequences ? span_of(p_, sequence_) : Span{};
    chunks_ = ceil_div(span_.length, kTokens);
  }

  __device__ __forceinline__ void run() {
    const int warp = warp_id();
    if (warp < kStateWarps) {
      state_warp(warp * kBlock);
    } else if (warp == kStateWarps) {
      prepare_warp([&](const Inputs& in, Factors& out) { form_t(in, out); });
    } else if (warp == kStateWarps + 1) {
      prepare_warp([&](const Inputs& in, Factors& out) { form_p(in, out); });
      zero_padding_rows(p_, blockIdx.x, gridDim.x);
    } else if (params_.vectorizable) {
      loader_warp<std::conditional_t<kSplit, float, Element>>(warp == kStateWarps + 2);
    } else {
      loader_warp<AnyLayout>(warp == kStateWarps + 2);
    }
  }

 private:
  __device__ __forceinline__ static void end_step() { barrier_sync(kStep, kThreads); }

  // With two stages, a chunk is prepared in the step that loads it.
  __device__ __forceinline__ static void await_loads_of_this_step() {
    if constexpr (kStages == 2) barrier_sync(kLoaded, 4 * kWarpSize);
  }

  // Fills a tile from the front of `source`, with one warp.
  template <int kColumns, class Stored>
  __device__ __forceinline__ static void load_tile(SharedTile<P, kTokens, kColumns>& tile,
                                                   const GlobalMatrix<Stored>& source) {
    if constexpr (std::is_same_v<Stored, Element>) {
      // Eight lanes copy 128 bytes of a row, so a row's further pieces are constant offsets.
      const int row = lane_id() / 8;
      const int column = lane_id() % 8 * 8;
      const auto mine = source.from(row, column);
      const uint32_t target = shared_address(&tile.plane[0][row][column]);
#pragma unroll
      for (int down = 0; down < kTokens; down += 4) {
#pragma unroll
        for (int across = 0; across < kColumns; across += 64) {
          copy_async(target + down * sizeof(tile.plane[0][0]) + 2 * across,
                     mine.address(down, across), mine.holds(down, across) ? 16 : 0);
        }
      }
    } else {
      constexpr int kRowsAtOnce = std::is_same_v<Stored, float> ? kTokens : 8;
      if constexpr (std::is_same_v<Stored, float>) {
        source.from(2 * kTokens).template prefetch<kTokens, kColumns, kWarpSize>();
      }
#pragma unroll 1
      for (int piece = 0; piece < kTokens / kRowsAtOnce * (kColumns / 64); ++piece) {
        const int row = piece / (kColumns / 64) * kRowsAtOnce;
        const int column = piece % (kColumns / 64) * 64;
        TileInFlight<Stored, kRowsAtOnce, 64, kWarpSize> rows;
        rows.load(source.from(row), column);
        rows.store(source, tile, row, column);
      }
    }
  }

  // One loader takes k and v; the other takes q and the gates.
  template <class Stored>
  __device__ __forceinline__ void loader_warp(bool takes_gates) const {
    const auto rows_of = [&](const View<4>& view, int head, int columns) {
      return GlobalMatrix<Stored>(view, view.offset(span_.batch, span_.begin, head), span_.length,
                                  columns);
    };
    auto keys = rows_of(takes_gates ? p_.q : p_.k, p_.key_head_of(head_), p_.key_dim);
    auto values = rows_of(p_.v, head_, p_.value_dim).from(0, first_value_);
    const GateReader gates(p_, span_, head_);
    RawGates next = gates.load(p_, lane_id());
    // Step -1 prepares the first chunk; step -2, if there are stages for it, loads it.
    for (int chunk = 0; chunk < chunks_ + kStages - 1; ++chunk) {
      if (chunk < chunks_) {
        Inputs& in = shared_.inputs[chunk % kStages];
        load_tile(takes_gates ? in.q : in.k, keys);
        keys = keys.from(kTokens);
        if (takes_gates) {
          const float log2_decay = gates.log2_decay(p_, next);
          const float beta = gates.beta(p_, next);
          next = gates.load(p_, (chunk + 1) * kTokens + lane_id());
          const GateSum sum = warp_running_sum<GateSum>(log2_decay);
          if (lane_id() < kTokens) {
            in.gate_sum[lane_id()] = sum;
            in.beta[lane_id()] = beta;
          }
        } else {
          load_tile(in.v, values);
          values = values.from(kTokens);
        }
      }
      if constexpr (!kSplit) {
        commit_copies();
        wait_for_copies<kStages - 3>();
      }
      await_loads_of_this_step();
      if (const int step = chunk - (kStages - 1); step >= -2) end_step();
    }
  }

  template <class Function>
  __device__ __forceinline__ void prepare_warp(Function prepare) const {
    if constexpr (kStages > 2) end_step();
    for (int chunk = 0; chunk <= chunks_; ++chunk) {
      await_loads_of_this_step();
      if (chunk < chunks_) prepare(shared_.inputs[chunk % kStages], shared_.factors[chunk % 2]);
      end_step();
    }
  }

  // Block (i, j) of a product, times G and a factor for each row. Entries above the diagonal are
  // left for the caller to drop.
  __device__ __forceinline__ static Block decayed(const Block& product, const Inputs& in, int i,
                                                  int j, const AlongRows<float>& factor) {
    const AlongRows<GateSum> later(in.gate_sum + i * kBlock);
    const AlongColumns<GateSum> earlier(in.gate_sum + j * kBlock);
    return make_block([&](int e) {
      return product.x[e] * factor[e] * fast_exp2(static_cast<float>(later[e] - earlier[e]));
    });
  }

  // The blocks of a b^T from the diagonal to kBand blocks below it.
  template <int kBand>
  __device__ __forceinline__ static void multiply_rows(Block (&product)[kTokenBlocks][kTokenBlocks],
                                                       const SharedTile<P, kTokens, kKeyDim>& a,
                                                       const SharedTile<P, kTokens, kKeyDim>& b) {
#pragma unroll
    for (int column = 0; column < kKeyDim; column += kBlock) {
      Right<P> right[kTokenBlocks];
#pragma unroll
      for (int i = 0; i < kTokenBlocks; ++i) {
        const Left<P> left = a.left(i * kBlock, column);
        right[i] = b.right_transposed(i * kBlock, column);
#pragma unroll
        for (int j = max(i - kBand, 0); j <= i; ++j) multiply_add(product[i][j], left, right[j]);
      }
    }
  }

  __device__ __forceinline__ void form_t(const Inputs& in, Factors& out) const {
    Block gram[kTokenBlocks][kTokenBlocks] = {};
    multiply_rows<1>(gram, in.k, in.k);
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      const auto norm =
          p_.normalize_qk ? norm_factors(diagonal_of(gram[i][i])) : AlongRows(1.F, 1.F);
      norm.store(out.key_norm + i * kBlock);
    }
    __syncwarp();

    const auto negated_lower = [&](int i, int j) {
      const AlongRows<float> beta(in.beta + i * kBlock);
      const AlongRows<float> norm(out.key_norm + i * kBlock);
      const AlongRows<float> factor(-beta.at[0] * norm.at[0], -beta.at[1] * norm.at[1]);
      return scaled_columns(decayed(gram[i][j], in, i, j, factor), out.key_norm + j * kBlock);
    };
    using Q = InversePrecision<P>;
    Block inverse[kTokenBlocks][kTokenBlocks];
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i)
      inverse[i][i] = invert_unit_lower<Q>(negated_lower(i, i));
    if constexpr (kTokenBlocks == 2) {
      const Block partial =
          multiply(to_left<Q>(inverse[1][1]), to_right(to_left<Q>(negated_lower(1, 0))));
      inverse[1][0] = multiply(to_left<Q>(partial), to_right(to_left<Q>(inverse[0][0])));
    }
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      const AlongRows<float> norm(out.key_norm + i * kBlock);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const AlongColumns<float> beta(in.beta + j * kBlock);
        out.t.store(i * kBlock, j * kBlock,
                    make_block([&](int e) { return inverse[i][j].x[e] * norm[e] * beta[e]; }));
      }
    }
    if (const int token = lane_id(); token < kTokens) {
      out.read[token] = out.key_norm[token] * fast_exp2(static_cast<float>(in.gate_sum[token]));
    }
  }

  __device__ __forceinline__ void form_p(const Inputs& in, Factors& out) const {
    Block scores[kTokenBlocks][kTokenBlocks] = {};
    Block squares[kTokenBlocks][kTokenBlocks] = {};
    if (p_.normalize_qk) multiply_rows<0>(squares, in.q, in.q);
    multiply_rows<1>(scores, in.q, in.k);
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      const auto norm =
          p_.normalize_qk ? norm_factors(diagonal_of(squares[i][i])) : AlongRows(1.F, 1.F);
      const AlongRows<float> factor(p_.scale * norm.at[0], p_.scale * norm.at[1]);
      factor.store(out.query + i * kBlock);
#pragma unroll
      for (int j = 0; j <= i; ++j) {
        const Block block = decayed(scores[i][j], in, i, j, factor);
        out.p.store(i * kBlock, j * kBlock, j < i ? block : lower_triangle(block));
      }
    }
    __syncwarp();
    if (const int token = lane_id(); token < kTokens) {
      const float from_start = fast_exp2(static_cast<float>(in.gate_sum[token]));
      out.query[token] *= from_start;
      out.write[token] =
          fast_exp2(static_cast<float>(in.gate_sum[kTokens - 1] - in.gate_sum[token]));
      if (token == kTokens - 1) out.decay = from_start;
    }
  }

  // The transposed state, from this lane's first element.
  __device__ __forceinline__ GlobalMatrix<AnyLayout> rows_of_state(const View<4>& states,
                                                                   int first_value) const {
    const View<3> transpose{states.data, states.dtype, {0, states.stride[3], states.stride[2]}};
    return GlobalMatrix<AnyLayout>(transpose, states.offset(sequence_, head_), p_.value_dim,
                                   p_.key_dim)
        .from(first_value + row_of(0), column_of(0));
  }

  __device__ __forceinline__ void state_warp(int column) const {
    const int first_value = first_value_ + column;
    const bool idle = first_value >= p_.value_dim || sequence_ >= p_.sequences;
    StateRows<P, kKeyBlocks> state;
    state.clear();
    if (!idle && p_.initial_state.present()) {
      const auto initial = rows_of_state(p_.initial_state, first_value);
#pragma unroll
      for (int j = 0; j < kKeyBlocks; ++j) {
        state.z[j] = make_block([&](int e) {
          return __uint_as_float(initial.load_bits((e & 2) * 4, j * kBlock + e % 2 + e / 4 * 8));
        });
      }
#pragma unroll
      for (int j = 0; j < kKeyBlocks; ++j) {
        state.z[j] = make_block(
            [&](int e) { return widen(__float_as_uint(state.z[j].x[e]), p_.initial_state.dtype); });
      }
    }
    if constexpr (kStages > 2) end_step();
    end_step();
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (!idle) advance(state, chunk, column);
      end_step();
    }
    if (idle || !p_.final_state.present()) return;
    const auto final = rows_of_state(p_.final_state, first_value);
#pragma unroll
    for (int i = 0; i < 8 * kKeyBlocks; ++i) {
      const int key = i % 2 + i / 4 * 8;
      const uint32_t bits[] = {__float_as_uint(state.z[i / 8].x[i % 8] * state.unscale())};
      store_if(final.address((i & 2) * 4, key), bits, final.holds((i & 2) * 4, key));
    }
  }

  __device__ __forceinline__ void advance(StateRows<P, kKeyBlocks>& state, int chunk,
                                          int column) const {
    const Inputs& in = shared_.inputs[chunk % kStages];
    const Factors& factors = shared_.factors[chunk % 2];
    state.fit_operand_range();

    // Z K^T and Z Q^T
    Block recalled[kTokenBlocks] = {};
    Block output[kTokenBlocks] = {};
    const float decay = factors.decay;
#pragma unroll
    for (int key = 0; key < kKeyBlocks; ++key) {
      const Left<P> z = to_left<P>(state.z[key]);
      state.z[key] = scaled(state.z[key], decay);
#pragma unroll
      for (int i = 0; i < kTokenBlocks; ++i) {
        multiply_add(recalled[i], z, in.k.right_transposed(i * kBlock, key * kBlock));
        multiply_add(output[i], z, in.q.right_transposed(i * kBlock, key * kBlock));
      }
    }

    // U^T = (V^T - Z K^T read) T^T
    Block update[kTokenBlocks] = {};
#pragma unroll
    for (int j = 0; j < kTokenBlocks; ++j) {
      const Block v = scaled(to_block(in.v.left_transposed(j * kBlock, column)), state.scale());
      const AlongColumns<float> read(factors.read + j * kBlock);
      const Left<P> residual =
          to_left<P>(make_block([&](int e) { return v.x[e] - recalled[j].x[e] * read[e]; }));
      output[j] = scaled_columns(output[j], factors.query + j * kBlock);
#pragma unroll
      for (int i = j; i < kTokenBlocks; ++i) {
        multiply_add(update[i], residual, factors.t.right_transposed(i * kBlock, j * kBlock));
      }
    }

    // O^T += U^T P^T and Z += U^T write K
#pragma unroll
    for (int j = 0; j < kTokenBlocks; ++j) {
      const Left<P> u = to_left<P>(update[j]);
#pragma unroll
      for (int i = j; i < kTokenBlocks; ++i) {
        multiply_add(output[i], u, factors.p.right_transposed(i * kBlock, j * kBlock));
      }
      const Left<P> written = to_left<P>(scaled_columns(update[j], factors.write + j * kBlock));
#pragma unroll
      for (int key = 0; key < kKeyBlocks; ++key) {
        multiply_add(state.z[key], written, in.k.right(j * kBlock, key * kBlock));
      }
      output[j] = scaled(output[j], state.unscale());
    }
    store_output(output, chunk * kTokens, first_value_ + column);
  }

  // Stores a chunk of O^T.
  __device__ __forceinline__ void store_output(const Block (&output)[kTokenBlocks], int token,
                                               int value) const {
    const int64_t origin = p_.o.offset(span_.batch, span_.begin + token, head_, value);
    const int rows = span_.length - token;
    if (!params_.vectorizable) {
      store_elements(output, GlobalMatrix<AnyLayout>(p_.o, origin, rows, p_.value_dim - value));
    } else if constexpr (kSplit) {
      store_elements(output, GlobalMatrix<float>(p_.o, origin, rows, p_.value_dim - value));
    } else {
      const auto o = GlobalMatrix<Element>(p_.o, origin, rows, p_.value_dim - value)
                         .from(row_of(0), column_of(0));
#pragma unroll
      for (int j = 0; j < kTokenBlocks; ++j) {
        const Right<P> pairs = to_right(to_left<P>(output[j]));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = j * kBlock + i / 2 * 8;
          const uint32_t pair[] = {pairs.plane[0][i]};
          store_if(o.address(row, i % 2 * 8), pair, o.holds(row, i % 2 * 8));
        }
      }
    }
  }

  template <class Stored>
  __device__ __forceinline__ static void store_elements(const Block (&output)[kTokenBlocks],
                                                        const GlobalMatrix<Stored>& o) {
    const auto mine = o.from(column_of(0), row_of(0));
#pragma unroll
    for (int i = 0; i < 8 * kTokenBlocks; ++i) {
      mine.store(i % 2 + i / 4 * 8, (i & 2) * 4, Floats<1>{{output[i / 8].x[i % 8]}});
    }
  }

  const ForwardParams& params_;
  const ForwardProblem& p_;
  Shared& shared_;
  int first_value_;
  int head_;
  int sequence_;
  Span span_;
  int chunks_;
};

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, 1)
    forward_kernel(const __grid_constant__ ForwardParams params) {
  Kernel(params).run();
}

template <class P>
void start_forward(const ForwardParams& params, const Launch& launch) {
  const ForwardProblem& p = params.problem;
  const auto start_padded = [&]<int kKeyDim>(std::integral_constant<int, kKeyDim>) {
    using Kernel = Forward<P, kKeyDim>;
    // Without a sequence there are still padding rows to zero.
    const int64_t blocks = int64_t{std::max(p.sequences, 1)} * p.value_heads *
                           ceil_div(p.value_dim, Kernel::kValueTile);
    start<forward_kernel<Kernel>>({blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)},
                                  launch, params);
  };
  if (p.key_dim <= 64) return start_padded(std::integral_constant<int, 64>{});
  if (p.key_dim <= 128) return start_padded(std::integral_constant<int, 128>{});
  start_padded(std::integral_constant<int, 256>{});
}

}  // namespace gdn::cuda::portable
