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
  static constexpr int kLoaderThreads = 2 * kWarpSize;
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
  static constexpr int kResidentBlocks = kSplit || kKeyDim > 128 ? 1 : 2;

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
    } else {
      loader_warp(warp == kStateWarps + 2);
    }
  }

 private:
  __device__ __forceinline__ static void end_step() { barrier_sync(kStep, kThreads); }

  // With two stages, a chunk is prepared in the step that loads it.
  __device__ __forceinline__ static void await_loads_of_this_step() {
    if constexpr (kStages == 2) barrier_sync(kLoaded, kLoaderThreads + 2 * kWarpSize);
  }

  template <int kColumns>
  __device__ __forceinline__ void load_tile(SharedTile<P, kTokens, kColumns>& tile,
                                            const View<4>& view, int head, int first_column,
                                            int columns, int chunk) const {
    const int first = chunk * kTokens;
    const int64_t origin = view.offset(span_.batch, span_.begin + first, head, first_column);
    const int rows = span_.length - first;
    const int thread = threadIdx.x % kLoaderThreads;
    if (!params_.vectorizable) {
      load_through_registers<4>(tile, GlobalMatrix<AnyLayout>(view, origin, rows, columns));
    } else if constexpr (kSplit) {
      const GlobalMatrix<float> source(view, origin, rows, columns);
      source.from_row(2 * kTokens).prefetch<kTokens, kColumns>(thread, kLoaderThreads);
      load_through_registers<kTokens>(tile, source);
    } else {
      constexpr int kThreadsInRow = kColumns / 8;
      const GlobalMatrix<Element> source(view, origin, rows, columns);
      const int column = thread % kThreadsInRow * 8;
#pragma unroll
      for (int step = 0; step < kTokens; step += kLoaderThreads / kThreadsInRow) {
        const int row = step + thread / kThreadsInRow;
        const bool valid = source.holds(row, column);
        copy_async(shared_address(&tile.plane[0][row][column]),
                   valid ? source.address(row, column) : view.data, valid);
      }
    }
  }

  template <int kRowsAtOnce, int kColumns, class Stored>
  __device__ __forceinline__ static void load_through_registers(
      SharedTile<P, kTokens, kColumns>& tile, const GlobalMatrix<Stored>& source) {
#pragma unroll 1
    for (int row = 0; row < kTokens; row += kRowsAtOnce) {
      TileInFlight<Stored, kRowsAtOnce, kColumns, kLoaderThreads> rows;
      rows.load(source.from_row(row));
      rows.store(source, tile, row);
    }
  }

  __device__ __forceinline__ void loader_warp(bool takes_gates) const {
    const GateReader gates(p_, head_);
    const int key_head = p_.key_head_of(head_);
    RawGates next = takes_gates ? gates.load(span_, lane_id()) : RawGates{};
    // Step -1 prepares the first chunk; step -2, if there are stages for it, loads it.
    for (int chunk = 0; chunk < chunks_ + kStages - 1; ++chunk) {
      if (chunk < chunks_) {
        Inputs& in = shared_.inputs[chunk % kStages];
        load_tile(in.k, p_.k, key_head, 0, p_.key_dim, chunk);
        load_tile(in.q, p_.q, key_head, 0, p_.key_dim, chunk);
        load_tile(in.v, p_.v, head_, first_value_, p_.value_dim - first_value_, chunk);
        if (takes_gates) {
          const Gates token = gates.activate(next);
          next = gates.load(span_, (chunk + 1) * kTokens + lane_id());
          const GateSum sum = warp_running_sum<GateSum>(token.log2_decay);
          if (lane_id() < kTokens) {
            in.gate_sum[lane_id()] = sum;
            in.beta[lane_id()] = token.beta;
          }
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
  __device__ __forceinline__ static Block decayed(const Block& product, const Inputs& in, int i, int j,
                                                  const AlongRows<float>& factor) {
    const AlongRows<GateSum> later(in.gate_sum + i * kBlock);
    const AlongColumns<GateSum> earlier(in.gate_sum + j * kBlock);
    return make_block([&](int e) {
      return product.x[e] * factor[e] * fast_exp2(static_cast<float>(later[e] - earlier[e]));
    });
  }

  __device__ __forceinline__ void form_t(const Inputs& in, Factors& out) const {
    Block gram[kTokenBlocks][kTokenBlocks] = {};
#pragma unroll
    for (int column = 0; column < kKeyDim; column += kBlock) {
      Left<P> keys[kTokenBlocks];
#pragma unroll
      for (int i = 0; i < kTokenBlocks; ++i) {
        keys[i] = in.k.left(i * kBlock, column);
#pragma unroll
        for (int j = 0; j <= i; ++j) multiply_add(gram[i][j], keys[i], transposed(keys[j]));
      }
    }
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      const auto norm = p_.normalize_qk ? norm_factors(diagonal_of(gram[i][i])) : AlongRows(1.F, 1.F);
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
    for (int i = 0; i < kTokenBlocks; ++i) inverse[i][i] = invert_unit_lower<Q>(negated_lower(i, i));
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
    Block squares[kTokenBlocks] = {};
#pragma unroll
    for (int column = 0; column < kKeyDim; column += kBlock) {
      Right<P> keys[kTokenBlocks];
#pragma unroll
      for (int i = 0; i < kTokenBlocks; ++i) {
        const Left<P> queries = in.q.left(i * kBlock, column);
        keys[i] = in.k.right_transposed(i * kBlock, column);
#pragma unroll
        for (int j = 0; j <= i; ++j) multiply_add(scores[i][j], queries, keys[j]);
        if (p_.normalize_qk) multiply_add(squares[i], queries, transposed(queries));
      }
    }
#pragma unroll
    for (int i = 0; i < kTokenBlocks; ++i) {
      const auto norm = p_.normalize_qk ? norm_factors(diagonal_of(squares[i])) : AlongRows(1.F, 1.F);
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
      out.write[token] = fast_exp2(static_cast<float>(in.gate_sum[kTokens - 1] - in.gate_sum[token]));
      if (token == kTokens - 1) out.decay = from_start;
    }
  }

  __device__ __forceinline__ void state_warp(int column) const {
    const int first_value = first_value_ + column;
    const bool idle = first_value >= p_.value_dim || sequence_ >= p_.sequences;
    StateRows<P, kKeyBlocks> state;
    state.clear();
    if (!idle) state.load(p_, {sequence_, head_, first_value});
    if constexpr (kStages > 2) end_step();
    end_step();
    for (int chunk = 0; chunk < chunks_; ++chunk) {
      if (!idle) advance(state, chunk, column);
      end_step();
    }
    if (!idle) state.store(p_, {sequence_, head_, first_value});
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
      store_output(scaled(output[j], state.unscale()), chunk * kTokens + j * kBlock,
                   first_value_ + column);
    }
  }

  // Stores a block of O^T.
  __device__ __forceinline__ void store_output(const Block& block, int token, int value) const {
    const int64_t origin = p_.o.offset(span_.batch, span_.begin + token, head_, value);
    const int rows = span_.length - token;
    if constexpr (!kSplit) {
      if (params_.vectorizable) {
        const GlobalMatrix<Element> o(p_.o, origin, rows, p_.value_dim - value);
        const Right<P> pairs = to_right(to_left<P>(block));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          const int row = row_of(0) + i / 2 * 8;
          const int column = column_of(0) + i % 2 * 8;
          if (!o.holds(row, column)) continue;
          *reinterpret_cast<uint32_t*>(o.address(row, column)) = pairs.plane[0][i];
        }
        return;
      }
    }
    const GlobalMatrix<AnyLayout> o(p_.o, origin, rows, p_.value_dim - value);
#pragma unroll
    for (int e = 0; e < 8; ++e) o.store(column_of(e), row_of(e), Floats<1>{{block.x[e]}});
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
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResidentBlocks)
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
    start<forward_kernel<Kernel>>({blocks, Kernel::kThreads, sizeof(typename Kernel::Shared)}, launch,
                                  params);
  };
  if (p.key_dim <= 64) return start_padded(std::integral_constant<int, 64>{});
  if (p.key_dim <= 128) return start_padded(std::integral_constant<int, 128>{});
  start_padded(std::integral_constant<int, 256>{});
}

}  // namespace gdn::cuda::portable
