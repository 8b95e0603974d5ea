// The gradients of a segment with channel gates: dQ, dK, dbeta and dg. Once the scans have left E
// and X, segments are independent and need no inverse, and so are the channels of a segment.
//
// A thread block takes one segment and key head, 32 channels and one value head at a time. Each of
// its eight warps takes a chunk of 16 tokens, through three steps:
//
//   1. With a lane for each channel, it forms its chunk's Q+, K+ and K- of kernel.cuh, here with
//      the factor scale p or beta r.
//   2. For every 16 value columns, it brings the segment's S forward to its chunk's start and dS'
//      back to its chunk's end, and adds to the products that column.cuh lists:
//
//        S = diag(exp(c_last)) S + K-^T E        D = diag(exp(c_last)) D + Q+^T dO - K+^T X
//
//   3. With a lane for each channel again, it forms the gradients; see column.cuh.
//
// The sums of dQ and dK over value heads, and what the L2 norm has yet to project, wait in the
// workspace's *stash*, where each thread has a place of its own.
#include "cuda/chunk/sm80/channel/backward.cuh"
#include "cuda/chunk/sm80/channel/column.cuh"
#include "cuda/chunk/sm80/channel/global_column.cuh"
#include "cuda/chunk/sm80/gradients/tasks.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kThreads = kSegmentFrags * kWarpSize;
constexpr int kChannelFrags = kWarpSize / kFragSide;

// A thread block's stash has one of these for every 32 channels.
using StashedTile = float[kSides][kFragSide][kThreads];

GDN_HOST_DEVICE int stashed_tiles(const RuleProblem& p) {
  return p.normalize_qk || p.value_heads > p.key_heads ? ceil_div(p.key_dim, kWarpSize) : 0;
}

// A chunk's products, for a warp's 32 channels. F and H are transposed.
struct alignas(16) ChunkProducts {
  struct Row {
    float at[kFragSide];
    float padding[4];  // so that lanes read their rows from different banks
  };
  Row attended[kWarpSize], recalled[kWarpSize], written[kWarpSize], f[kFragSide], h[kFragSide];
  float through[kWarpSize];
};

__device__ __forceinline__ void store_frag(const Frag16& frag, ChunkProducts::Row* rows) {
#pragma unroll
  for (int e = 0; e < 8; e += 2)
    *reinterpret_cast<float2*>(&rows[row_of(e)].at[column_of(e)]) = {frag.x[e], frag.x[e + 1]};
}

template <class P>
class ChannelGradients {
  static constexpr int kBuffers = P::kPlanes == 1 ? 4 : 1;
  using Tile = SharedTile<P, kWarpSize, kSegment>;

  // Sixteen value columns of a segment's dO, X and E, and of 32 rows of S and dS'. All but dO are
  // transposed.
  struct Slice {
    StoredFrag<P> d_o[kSegmentFrags], x[kSegmentFrags], e[kSegmentFrags];
    StoredFrag<P> state[kChannelFrags], d_state[kChannelFrags];
  };

  struct Operands {
    Tile query, erase, write;  // the transposes of Q+, -K+ and K-
    Slice slices[kBuffers];
  };

  // The sums of step 2, with a row for each channel.
  struct Sums {
    Frag16 attended[kChannelFrags], recalled[kChannelFrags], written[kChannelFrags], f, h;
    float through[kChannelFrags][2];
  };

 public:
  struct Shared {
    union {
      Operands operands;
      ChunkProducts products[kSegmentFrags];
    };
    float decay[kSegmentFrags][kWarpSize];  // exp(c_last), with a lane's four rows together
    ParameterTerms terms[kSegmentFrags][kWarpSize];
    // Each thread's own, by Side, for want of registers: x dx^T, and beta r or scale p.
    float radial[kThreads], factor[kThreads];
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);

  // Warps w and w + 4 share a tensor core, so one takes an early chunk and the other a late one.
  __device__ __forceinline__ ChannelGradients(const ChannelBackwardParams& params,
                                              const SegmentTask& task, int warp)
      : params_(params),
        p_(params.problem.forward),
        shared_(shared_storage<Shared>()),
        task_(task),
        own_(warp < 4 ? warp : kSegmentFrags + 3 - warp),
        tokens_{task.span.batch, task.span.begin + own_ * kFragSide,
                min(max(task.span.length - own_ * kFragSide, 0), int{kFragSide})} {}

  __device__ __forceinline__ void run() {
    shared_.radial[threadIdx.x] = 0;
    const int siblings = p_.value_heads / p_.key_heads;
#pragma unroll 1
    for (int first = 0; first < p_.key_dim; first += kWarpSize) {
#pragma unroll 1
      for (int sibling = 0; sibling < siblings; ++sibling) {
        head_ = p_.value_head_of(task_.key_head, sibling);
        first_channel_ = first;
        take_channels(sibling > 0, sibling + 1 == siblings);
      }
    }
    if (p_.normalize_qk && tokens_.length > 0) project();
  }

 private:
  __device__ __forceinline__ int channel() const { return first_channel_ + lane_id(); }

  __device__ __forceinline__ GlobalColumn column_in(const View<4>& view, int head) const {
    return {view, tokens_, head, channel(), p_.key_dim};
  }

  __device__ __forceinline__ GlobalColumn gradient_of(int side) const {
    return column_in(side == kKeys ? params_.problem.d_k : params_.problem.d_q, task_.key_head);
  }

  __device__ __forceinline__ float& stashed(int side, int token) const {
    auto* tiles = reinterpret_cast<StashedTile*>(params_.stash) + blockIdx.x * stashed_tiles(p_);
    return tiles[first_channel_ / kWarpSize][side][token][threadIdx.x];
  }

  __device__ __forceinline__ RawGates load_beta() const {
    return GateReader(p_, tokens_, head_).load(p_, lane_id());
  }

  // r or p, by Side.
  __device__ __forceinline__ float norm() const {
    return tokens_.length > 0 ? params_.norms[params_.entry(task_.segment, head_)][own_][lane_id()]
                              : 0.0F;
  }

  __device__ __forceinline__ void take_channels(bool adds_to_stash, bool is_last) {
    const RawGates raw_beta = load_beta();
    const float own_norm = norm();
    for (int slice = 0; slice < kBuffers - 1; ++slice) fetch(slice);
    ChannelColumn<kFragSide> column = load_column();
    const float factor =
        own_norm * (lane_id() < kFragSide ? GateReader::beta(p_, raw_beta) : p_.scale);
    scale_tokens(column.k, factor, kKeys);
    scale_tokens(column.q, factor, kQueries);
    shared_.factor[threadIdx.x] = factor;
    store_operands(column);
    if (is_last) {
      prefetch_next_channels(p_.q, task_.key_head);
      prefetch_next_channels(p_.k, task_.key_head);
    }
    prefetch_next_channels(params_.inputs.gates.raw, head_);

    ChunkProducts& products = shared_.products[own_];
    const Sums sums = sum_over_values();
    __syncthreads();
    store_sums(sums, products);
    __syncwarp();

    ColumnGradients<kFragSide> d =
        column.from_state(floats_at(products.attended[lane_id()].at),
                          floats_at(products.recalled[lane_id()].at), products.through[lane_id()]);
    const Column written = floats_at(products.written[lane_id()].at);
#pragma unroll
    for (int j = 0; j < kFragSide; ++j)
      column.add_token(d, j, floats_at(products.f[j].at), floats_at(products.h[j].at),
                       written.at[j]);
    if (p_.normalize_qk) {
      add_radial_parts(column.k, d.k, kKeys);
      add_radial_parts(column.q, d.q, kQueries);
    }
    const auto finish = [&](Column& sum, int side) {
      scale_tokens(sum, shared_.factor[threadIdx.x], side);
      if (adds_to_stash) {
#pragma unroll
        for (int i = 0; i < kFragSide; ++i) sum.at[i] += stashed(side, i);
      }
      if (is_last && !p_.normalize_qk) return gradient_of(side).store(sum);
#pragma unroll
      for (int i = 0; i < kFragSide; ++i) stashed(side, i) = sum.at[i];
    };
    finish(d.k, kKeys);
    finish(d.q, kQueries);
    finish_gates(d.g);
    if (first_channel_ == 0) {
      const int token = lane_id() % kFragSide;
      store_beta_gradient(params_.problem, tokens_, head_, token, load_beta(),
                          products.h[token].at[token]);
    }
    __syncthreads();
    if (own_ == 0 && params_.parameter_terms != nullptr && channel() < p_.key_dim) {
      ParameterTerms sum;
      for (const auto& of_chunk : shared_.terms) sum += of_chunk[lane_id()];
      params_.parameter_terms[params_.entry(task_.segment, head_) * p_.key_dim + channel()] = sum;
    }
  }

  __device__ __forceinline__ void prefetch_next_channels(const View<4>& view, int head) const {
    GlobalMatrix<AnyLayout>(view, view.offset(tokens_.batch, tokens_.begin, head), tokens_.length,
                            p_.key_dim)
        .prefetch(lane_id() % kFragSide, first_channel_ + kWarpSize + (lane_id() & kFragSide));
  }

  // `factor` is by Side.
  __device__ __forceinline__ static void scale_tokens(Column& column, float factor, int side) {
#pragma unroll
    for (int i = 0; i < kFragSide; ++i) column.at[i] *= from_lane_of(factor, side, i);
  }

  __device__ __forceinline__ ChannelColumn<kFragSide> load_column() const {
    const GlobalColumn q = column_in(p_.q, task_.key_head), k = column_in(p_.k, task_.key_head);
    const GlobalColumn g = column_in(params_.inputs.gates.raw, head_);
    const GlobalColumn::Bits q_bits = q.load(), k_bits = k.load(), g_bits = g.load();
    const ChannelActivation activation(params_.inputs.gates, head_);
    const float bias = activation.bias(channel(), p_.key_dim);
    keep_loads_above();
    ChannelColumn<kFragSide> column{q.widened(q_bits), k.widened(k_bits), g.widened(g_bits)};
    if (activation.applies()) {
#pragma unroll
      for (float& x : column.a.at) x += bias;
      activation.activate(column.a.at);
    }
#pragma unroll
    for (int i = 0; i < kFragSide; ++i)
      column.a.at[i] = g.holds(i) ? fast_exp2(kLog2E * column.a.at[i]) : 1.0F;
    return column;
  }

  __device__ __forceinline__ void store_operands(const ChannelColumn<kFragSide>& column) const {
    Floats<kPiece> query[2], erase[2], write[2];
    float from_start = 1, to_end = 1;
#pragma unroll
    for (int i = 0, j = kFragSide - 1; i < kFragSide; ++i, --j) {
      from_start *= column.a.at[i];
      query[i / kPiece].at[i % kPiece] = column.q.at[i] * from_start;
      erase[i / kPiece].at[i % kPiece] = -column.k.at[i] * from_start;
      write[j / kPiece].at[j % kPiece] = column.k.at[j] * to_end;
      to_end *= column.a.at[j];
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int token = own_ * kFragSide + half * kPiece;
      shared_.operands.query.store(lane_id(), token, query[half]);
      shared_.operands.erase.store(lane_id(), token, erase[half]);
      shared_.operands.write.store(lane_id(), token, write[half]);
    }
    shared_.decay[own_][lane_id() % 8 * 4 + lane_id() / 8] = from_start;
  }

  __device__ __forceinline__ int chunks() const { return ceil_div(task_.span.length, kFragSide); }

  // The whole block starts copying a Slice, if there is one of that number.
  __device__ __forceinline__ void fetch(int index) const {
    if (index < params_.d_states.rows) {
      constexpr int kFragBytes = sizeof(StoredFrag<P>);
      Slice& slice = shared_.operands.slices[index % kBuffers];
      const MatrixRows rows{task_.segment, head_, index * kFragSide};
      const int key = first_channel_ / kFragSide;
      const int token_bytes = chunks() * kFragBytes;
      const int key_bytes = (params_.d_states.columns - key) * kFragBytes;
      OperandRows(params_.d_o, task_.span, head_)
          .copy<P, kSegment, kFragSide, kThreads>(
              0, rows.first_value, threadIdx.x, [&](int plane, int row, int column) {
                return reinterpret_cast<char*>(&slice.d_o[row / kFragSide].plane[plane]) +
                       StoredFrag<P>::byte_of({row % kFragSide, column});
              });
      copy_whole<kThreads>(slice.x, fragments_of<P>(params_.d_residuals, rows), token_bytes);
      copy_whole<kThreads>(slice.e, fragments_of<P>(params_.saved.residuals, rows), token_bytes);
      copy_whole<kThreads>(slice.state, fragments_of<P>(params_.saved.states, rows) + key,
                           key_bytes);
      copy_whole<kThreads>(slice.d_state, fragments_of<P>(params_.d_states, rows) + key, key_bytes);
    }
    commit_copies();
  }

  __device__ __forceinline__ Sums sum_over_values() const {
    Sums sums{};
#pragma unroll 1
    for (int index = 0; index < params_.d_states.rows; ++index) {
      if constexpr (kBuffers == 1) {
        __syncthreads();
        fetch(index);
      }
      wait_for_copies<(kBuffers > 1 ? kBuffers - 2 : 0)>();
      __syncthreads();
      if constexpr (kBuffers > 1) fetch(index + kBuffers - 1);
      if (tokens_.length > 0) add_slice(sums, shared_.operands.slices[index % kBuffers]);
    }
    return sums;
  }

  __device__ __forceinline__ void decay(Frag16 (&rows)[kChannelFrags], int chunk) const {
    const float4 factors = reinterpret_cast<const float4*>(shared_.decay[chunk])[row_of(0)];
    rows[0] = scaled_rows(rows[0], {factors.x, factors.y});
    rows[1] = scaled_rows(rows[1], {factors.z, factors.w});
  }

  __device__ __forceinline__ void add_slice(Sums& sums, const Slice& slice) const {
    const Operands& operands = shared_.operands;
    Frag16 state[kChannelFrags], d_state[kChannelFrags];
#pragma unroll
    for (int n = 0; n < kChannelFrags; ++n) state[n] = to_frag(slice.state[n].left_transposed());
#pragma unroll 1
    for (int j = 0; j < own_; ++j) {
      const Right<P> e = slice.e[j].right_transposed();
      decay(state, j);
#pragma unroll
      for (int n = 0; n < kChannelFrags; ++n) {
        multiply_add(state[n], operands.write.left(n * kFragSide, j * kFragSide), e);
      }
    }
    const Right<P> own_d_o = slice.d_o[own_].right_transposed();
    const Right<P> own_x = slice.x[own_].right();
#pragma unroll
    for (int n = 0; n < kChannelFrags; ++n) {
      const Left<P> rounded = to_left<P>(state[n]);
      multiply_add(sums.attended[n], rounded, own_d_o);
      multiply_add(sums.recalled[n], rounded, own_x);
      d_state[n] = to_frag(slice.d_state[n].left_transposed());
    }

#pragma unroll 1
    for (int j = chunks() - 1; j > own_; --j) {
      const Right<P> d_o = slice.d_o[j].right();
      const Right<P> x = slice.x[j].right_transposed();
      decay(d_state, j);
#pragma unroll
      for (int n = 0; n < kChannelFrags; ++n) {
        multiply_add(d_state[n], operands.query.left(n * kFragSide, j * kFragSide), d_o);
        multiply_add(d_state[n], operands.erase.left(n * kFragSide, j * kFragSide), x);
      }
    }
    const Right<P> own_e = slice.e[own_].right();
    multiply_add(sums.f, slice.e[own_].left_transposed(), own_d_o);
    multiply_add(sums.h, slice.e[own_].left_transposed(), own_x);
#pragma unroll
    for (int n = 0; n < kChannelFrags; ++n) {
      multiply_add(sums.written[n], to_left<P>(d_state[n]), own_e);
#pragma unroll
      for (int i = 0; i < 8; ++i) sums.through[n][i / 2 % 2] += state[n].x[i] * d_state[n].x[i];
    }
  }

  __device__ __forceinline__ static void store_sums(const Sums& sums, ChunkProducts& products) {
    store_frag(sums.f, products.f);
    store_frag(sums.h, products.h);
#pragma unroll
    for (int n = 0; n < kChannelFrags; ++n) {
      const int first = n * kFragSide;
      store_frag(sums.attended[n], products.attended + first);
      store_frag(sums.recalled[n], products.recalled + first);
      store_frag(sums.written[n], products.written + first);
      over_quad({sums.through[n][0], sums.through[n][1]}).store(products.through + first);
    }
  }

  // Stores the raw gates' gradients, and leaves the chunk's parts of the parameters'.
  __device__ __forceinline__ void finish_gates(Column& d_g) const {
    const ChannelActivation activation(params_.inputs.gates, head_);
    if (activation.applies()) {
      const GlobalColumn g = column_in(params_.inputs.gates.raw, head_);
      const Column raw = g.widened(g.load());
      const float bias = activation.bias(channel(), p_.key_dim);
      ParameterTerms terms;
#pragma unroll
      for (int i = 0; i < kFragSide; ++i) {
        const GateSlopes slopes = activation.slopes(raw.at[i] + bias);
        if (g.holds(i)) terms += {d_g.at[i] * slopes.a_log, d_g.at[i] * slopes.raw};
        d_g.at[i] *= slopes.raw;
      }
      shared_.terms[own_][lane_id()] = terms;
    }
    column_in(params_.d_gates, head_).store(d_g);
  }

  // Adds the warp's 32 channels to each token's x dx^T, which is the same with and without factors.
  __device__ __forceinline__ void add_radial_parts(const Column& x, const Column& d_x, int side) {
    // Each exchange halves the tokens that a lane is left with.
    float parts[kFragSide];
#pragma unroll
    for (int i = 0; i < kFragSide; ++i) parts[i] = x.at[i] * d_x.at[i];
#pragma unroll
    for (int half = kFragSide / 2; half > 0; half /= 2) {
      const bool upper = (lane_id() & half) != 0;
#pragma unroll
      for (int i = 0; i < kFragSide / 2; ++i) {
        if (i >= half) continue;
        const float kept = upper ? parts[i + half] : parts[i];
        parts[i] = kept + __shfl_xor_sync(kAllLanes, upper ? parts[i] : parts[i + half], half);
      }
    }
    const float sum = parts[0] + __shfl_xor_sync(kAllLanes, parts[0], kFragSide);
    if (lane_id() / kFragSide == side) shared_.radial[threadIdx.x] += sum;
  }

  // The L2 norm's own gradient: for a row x with factor r, dx -= r^2 (x dx^T) x.
  __device__ __forceinline__ void project() {
    const float factor = -shared_.radial[threadIdx.x] * norm() * norm();
#pragma unroll 1
    for (int i = 0; i < kSides * stashed_tiles(p_); ++i) {
      const int side = i % kSides;
      first_channel_ = i / kSides * kWarpSize;
      const GlobalColumn source = column_in(side == kKeys ? p_.k : p_.q, task_.key_head);
      const GlobalColumn::Bits bits = source.load();
      Column sum;
#pragma unroll
      for (int token = 0; token < kFragSide; ++token) sum.at[token] = stashed(side, token);
      keep_loads_above();
      const Column x = source.widened(bits);
#pragma unroll
      for (int token = 0; token < kFragSide; ++token)
        sum.at[token] += from_lane_of(factor, side, token) * x.at[token];
      gradient_of(side).store(sum);
    }
  }

  const ChannelBackwardParams& params_;
  const RuleProblem& p_;
  Shared& shared_;
  const SegmentTask task_;
  const int own_;      // this warp's chunk
  const Span tokens_;  // of that chunk
  int head_ = 0;
  int first_channel_ = 0;
};

template <class P>
__global__ void __launch_bounds__(kThreads, 1)
    channel_gradients_kernel(const __grid_constant__ ChannelBackwardParams params) {
  const int warp = warp_id();
  for_each_task(params.problem.forward,
                [&](const SegmentTask& task) { ChannelGradients<P>(params, task, warp).run(); });
}

template <class P>
void start_gradients(const ChannelBackwardParams& params, const Launch& launch) {
  const int blocks = std::min(most_blocks(params.problem.forward), multiprocessors(launch.device));
  start<channel_gradients_kernel<P>>(
      {blocks, kThreads, sizeof(typename ChannelGradients<P>::Shared)}, launch, params);
}

}  // namespace

size_t channel_stash_bytes(const RuleProblem& p) {
  return sizeof(StashedTile) * stashed_tiles(p) * most_blocks(p);
}

void start_segment_gradients(const ChannelBackwardParams& params, const Launch& launch) {
  params.split ? start_gradients<Bf16x2>(params, launch)
               : start_gradients<BFloat16>(params, launch);
}

}  // namespace gdn::cuda::portable
