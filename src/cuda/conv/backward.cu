// The convolution's gradients. With s the sum before the activation, which is computed again:
//
//   ds[t] = dy[t] slope(s[t])        dx[t] = sum over j of weight[j] ds[t + (W - 1) - j]
//   d_weight[j] = sum over t of ds[t] x[t - (W - 1) + j]        d_bias = sum over t of ds[t]
//
// kernel.cuh describes the two kinds of block. Here the edges also store dx of the tokens that the
// final state holds. Each tile, and each group of edges, leaves one row of partial sums for the
// weights.
#include "cuda/backends.hpp"
#include "cuda/conv/kernel.cuh"
#include "cuda/primitives/forget.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kBlocksPerMultiprocessor = 3;
constexpr int kMaxEdgeGroups = 64;
constexpr int kShortestTile = 26;
constexpr int kLongestTile = 512;

struct Params {
  ConvBackwardProblem problem;
  Tiling tiling;
  int edge_groups;
  PartialSums sums;  // the edge groups' rows come first
};

// Takes tokens one by one, and gives each one's dx kWidth - 1 tokens later.
template <int kWidth, int kChannels>
class GradientStream {
 public:
  __device__ __forceinline__ GradientStream(const ConvProblem& p, int channel, int count)
      : filter_(p, channel, count), activates_(p.activation == Activation::kSilu) {}

  // A token that is not `live` has ds = 0. One that is `summed` adds to the weights' gradients.
  __device__ __forceinline__ float step(int c, float x, float d_y, bool live, bool summed) {
    inputs_.push(c, x);
    const float slope = silu_if(activates_, inputs_.convolve(c, filter_)).slope;
    const float d_sum = live ? d_y * slope : 0.0F;
    d_sums_.push(c, d_sum);
    if (summed) {
#pragma unroll
      for (int j = 0; j < kWidth; ++j)
        d_taps_[j][c] = fmaf(d_sum, inputs_.values[j][c], d_taps_[j][c]);
      d_bias_[c] += d_sum;
    }
    return d_sums_.correlate(c, filter_);
  }

  __device__ __forceinline__ void restart() { inputs_ = d_sums_ = {}; }

  __device__ __forceinline__ void store_sums(const PartialSums& sums, int row, int channel) const {
    if (!sums.is_wanted() || channel >= sums.columns) return;
#pragma unroll
    for (int j = 0; j <= kWidth; ++j) {
      const int plane = j - (kWidth - sums.matrix_planes);
      if (plane < 0) continue;
      const float(&values)[kChannels] = j < kWidth ? d_taps_[j] : d_bias_;
      if constexpr (kChannels == 4) {
        *reinterpret_cast<float4*>(sums.at(row, plane, channel)) = {values[0], values[1], values[2],
                                                                    values[3]};
      } else {
        static_assert(kChannels == 1);
        *sums.at(row, plane, channel) = values[0];
      }
    }
  }

 private:
  Filter<kWidth, kChannels> filter_;
  bool activates_;
  Window<kWidth, kChannels> inputs_, d_sums_;
  float d_taps_[kWidth][kChannels] = {};
  float d_bias_[kChannels] = {};
};

// How many of a sequence's last tokens have a share of d_final_state.
__device__ __forceinline__ int tail_length(const ConvBackwardProblem& b) {
  return b.d_final_state.present() ? b.forward.state_length : 0;
}

template <class Piece, int kWidth>
__device__ __forceinline__ void run_body(const Params& params) {
  constexpr int kChannels = Piece::kSize, kHalo = kWidth - 1;
  constexpr int kGroup =
      sizeof(Piece) > 8 ? 4 : 8;  // the tokens whose loads are in flight together
  const ConvBackwardProblem& b = params.problem;
  const ConvProblem& p = b.forward;
  int channel = params.tiling.thread_in_row() * kChannels;
  const int count = p.channels - channel;
  const int tile = params.tiling.tile_in_batch(), batch = tile / params.tiling.tiles;
  const int begin = tile % params.tiling.tiles * params.tiling.tile_tokens;
  const int end = min(begin + params.tiling.tile_tokens, p.tokens);
  const int read_end = min(end + kHalo, p.tokens);

  Piece next_x[kGroup], next_d_y[kGroup];

  const auto origin_of = [&](const View<3>& view) {
    forget(channel);
    return view.offset(batch) + channel * (kChannels > 1 ? 1 : view.stride[2]);
  };
  const auto load_group = [&](int first) {
    load_tokens(next_x, p.x, origin_of(p.x), first, read_end, count);
    load_tokens(next_d_y, b.d_y, origin_of(b.d_y), first, read_end, count);
  };
  load_group(begin - kHalo);
  GradientStream<kWidth, kChannels> stream(p, channel, count);
  // A bit for each token from `first` on. Those of `stored` are for the token kHalo before.
  unsigned live = 0, summed = 0;
  uint64_t stored = 0;
#pragma unroll 1
  for (int step = 0, first = begin - kHalo; first < end + kHalo; step += kGroup, first += kGroup) {
    if (step % kWarpSize == 0) {
      const int token = first + lane_id();
      const Place place = place_of(p, batch, token);
      const bool is_body = place.in_sequence && place.before >= kWidth;
      const bool is_own = token >= begin && token < end;
      const bool is_stored = !place.in_sequence || (is_body && place.after >= tail_length(b));
      live = __ballot_sync(kAllLanes, is_body);
      summed = __ballot_sync(kAllLanes, is_own && is_body);
      stored |= uint64_t{__ballot_sync(kAllLanes, is_own && is_stored)} << kHalo;
    }
    Piece x[kGroup], d_y[kGroup];
#pragma unroll
    for (int i = 0; i < kGroup; ++i) {
      x[i] = next_x[i];
      d_y[i] = next_d_y[i];
    }
    load_group(first + kGroup);
    keep_loads_above();
    int64_t offset = origin_of(b.d_x) + (first - kHalo) * b.d_x.stride[1];
#pragma unroll
    for (int i = 0; i < kGroup; ++i, offset += b.d_x.stride[1]) {
      float d_x[kChannels];
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        d_x[c] = stream.step(c, x[i].at(c, p.x.dtype), d_y[i].at(c, b.d_y.dtype),
                             (live >> i & 1) != 0, (summed >> i & 1) != 0);
      }
      Piece::store(b.d_x, offset, (stored >> i & 1) != 0 ? count : 0, d_x);
    }
    live >>= kGroup;
    summed >>= kGroup;
    stored >>= kGroup;
  }
  stream.store_sums(params.sums, params.edge_groups + tile, channel);
}

// One channel of one sequence. The initial state's columns count as the tokens before token 0.
template <int kWidth>
struct Edge {
  const ConvBackwardProblem& b;
  int sequence;
  int channel;
  Span span;

  __device__ __forceinline__ float input(int token) const {
    const ConvProblem& p = b.forward;
    if (token >= 0) {
      return element_or_zero(p.x, p.x.offset(span.batch, span.begin + token, channel),
                             token < span.length);
    }
    return element_or_zero(p.initial_state,
                           p.initial_state.offset(sequence, channel, p.state_length + token),
                           p.initial_state.present() && token > -p.width);
  }

  __device__ __forceinline__ void store(int token, float gradient) const {
    const int length = b.forward.state_length, column = token - span.length + length;
    if (b.d_final_state.present() && column >= 0) {
      gradient +=
          element_or_zero(b.d_final_state, b.d_final_state.offset(sequence, channel, column), true);
    }
    if (token >= 0) {
      store_float(element_address(b.d_x, b.d_x.offset(span.batch, span.begin + token, channel)),
                  b.d_x.dtype, gradient);
    } else if (b.d_initial_state.present() && token >= -length) {
      store_float(element_address(b.d_initial_state,
                                  b.d_initial_state.offset(sequence, channel, length + token)),
                  b.d_initial_state.dtype, gradient);
    }
  }

  // Stores the gradients of the kWidth tokens from `begin`, and with kIsFirst of the kWidth - 1
  // before.
  template <bool kIsFirst>
  __device__ __forceinline__ void run(GradientStream<kWidth, 1>& stream, int begin) const {
    constexpr int kHalo = kWidth - 1, kCount = kWidth + 2 * kHalo;
    float x[kCount], d_y[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int token = begin - kHalo + i;
      x[i] = input(token);
      d_y[i] = element_or_zero(b.d_y, b.d_y.offset(span.batch, span.begin + token, channel),
                               i >= kHalo && token < span.length);
    }
    stream.restart();
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int token = begin - kHalo + i;
      const bool live = i >= kHalo && token < span.length;
      const float gradient = stream.step(0, x[i], d_y[i], live, kIsFirst && live && token < kWidth);
      if (i >= (kIsFirst ? kHalo : 2 * kHalo) && token - kHalo < span.length)
        store(token - kHalo, gradient);
    }
  }
};

template <int kWidth>
__device__ __forceinline__ void run_edges(const Params& params) {
  const ConvBackwardProblem& b = params.problem;
  const ConvProblem& p = b.forward;
  const int slabs = ceil_div(p.channels, kConvThreads);
  const int group = blockIdx.x / slabs, channel = blockIdx.x % slabs * kConvThreads + threadIdx.x;
  if (channel >= p.channels) return;
  GradientStream<kWidth, 1> stream(p, channel, 1);
#pragma unroll 1
  for (int sequence = group; sequence < p.sequences; sequence += params.edge_groups) {
    Edge<kWidth> edge{b, sequence, channel, span_of(p, sequence)};
    forget(edge.channel);
    edge.template run<true>(stream, 0);
#pragma unroll 1
    for (int token = -p.state_length; token <= -kWidth; ++token) edge.store(token, 0);
#pragma unroll 1
    for (int begin = max(kWidth, edge.span.length - tail_length(b)); begin < edge.span.length;
         begin += kWidth) {
      edge.template run<false>(stream, begin);
    }
  }
  stream.store_sums(params.sums, group, channel);
}

template <class Piece, int kWidth>
__global__ void __launch_bounds__(kConvThreads, kBlocksPerMultiprocessor)
    conv_backward_kernel(const __grid_constant__ Params params) {
  if (params.tiling.takes_edges()) return run_edges<kWidth>(params);
  run_body<Piece, kWidth>(params);
}

// Long tiles read less halo and leave fewer partial sums, but a last wave of blocks that is nearly
// empty takes as long as a full one. So they are cut to fill whole waves. Packed and gathered
// pieces get the same tiles, and so the same bits.
constexpr int kSpoilingBlocks = 32;

int tile_tokens(const ConvProblem& p) {
  const int wave = kBlocksPerMultiprocessor * multiprocessors(current_device());
  const int64_t strips =
      std::max(p.batch, 1) * int64_t{ceil_div(p.channels, kConvThreads * kPackedChannels)};
  const int64_t waves = ceil_div(strips * ceil_div(p.tokens, kLongestTile), wave);
  const int tiles = std::max(static_cast<int>(waves * wave / strips), 1);
  return std::max(ceil_div(p.tokens, tiles), kShortestTile);
}

Params params_of(const ConvBackwardProblem& b, int channels_of_a_thread, void* workspace) {
  const ConvProblem& p = b.forward;
  const int groups = std::min(p.sequences, kMaxEdgeGroups);
  const Tiling tiling(p, groups, channels_of_a_thread, tile_tokens(p));
  return {b,
          tiling,
          groups,
          {static_cast<float*>(workspace), groups + p.batch * tiling.tiles, p.channels, p.width,
           b.d_weight, b.d_bias}};
}

// Impossible offsets make every gradient NaN.
__global__ void __launch_bounds__(kConvThreads)
    spoil_kernel(const __grid_constant__ ConvBackwardProblem b) {
  const ConvProblem& p = b.forward;
  if (!has_bad_offsets(p)) return;
  spoil(b.d_x, {p.batch, p.tokens, p.channels});
  spoil(b.d_initial_state, {p.sequences, p.channels, p.state_length});
  spoil(b.d_weight, {p.channels, p.width});
  spoil(b.d_bias, {p.channels});
}

template <class Piece, int kWidth>
void run_with(const ConvBackwardProblem& b, const Launch& launch) {
  const Params params = params_of(b, Piece::kSize, launch.workspace);
  const Grid grid{params.tiling.blocks(b.forward), kConvThreads};
  if (grid.blocks > 0) start<conv_backward_kernel<Piece, kWidth>>(grid, launch, params);
  start_sums(params.sums, launch);
  if (b.forward.cu_seqlens.present())
    start<spoil_kernel>({kSpoilingBlocks, kConvThreads}, launch, b);
}

}  // namespace

size_t workspace_bytes(const ConvBackwardProblem& b) {
  const Params params = params_of(b, 1, nullptr);
  return params.sums.is_wanted() ? params.sums.bytes() : 0;
}

void run(const ConvBackwardProblem& b, const Launch& launch) {
  const ConvProblem& p = b.forward;
  if (p.width > kUsualWidth) return run_with<GatheredPiece<1>, kMaxConvWidth>(b, launch);
  const auto run_packed = [&]<class Piece>(Piece) { run_with<Piece, kUsualWidth>(b, launch); };
  if (!with_packed_piece<kPackedChannels>(p.channels, run_packed, p.x, b.d_y, b.d_x)) {
    run_with<GatheredPiece<1>, kUsualWidth>(b, launch);
  }
}

}  // namespace gdn::cuda::portable
