// The convolution of a few tokens for each sequence, by edge blocks alone. They need fewer
// registers than body blocks, so more of them wait for memory at once.
#include "cuda/conv/edge.cuh"
#include "cuda/conv/short.hpp"
#include "cuda/layer/sm90_features.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kBlocksPerMultiprocessor = 7;
constexpr int kPaddingRows = 4;  // rows of blocks after the sequences', for a packed batch

struct Params {
  Divisor slabs;
  ConvProblem problem;
};

template <class Channels>
__device__ __forceinline__ void fill_padding(const ConvProblem& p, int row, int channel) {
  const float value = padding_value(p);
  if (channel >= p.channels || (value == 0.0F && p.slots.keeps_skipped_rows)) return;
  const Channels channels(p, channel);
  for_each_padding_token(p, row, kPaddingRows,
                         [&](int token) { channels.store_output(0, token, Channels::all(value)); });
}

template <class Channels>
__global__ void __launch_bounds__(kConvThreads, kBlocksPerMultiprocessor)
    short_conv_kernel(const __grid_constant__ Params params) {
  const ConvProblem& p = params.problem;
  const auto [sequence, slab] = params.slabs.divide(blockIdx.x);
  const int channel = (slab * kConvThreads + threadIdx.x) * Channels::kChannels;
  wait_for_previous_kernel();
  if (sequence >= p.sequences) return fill_padding<Channels>(p, sequence - p.sequences, channel);
  Edge<Channels>::run(p, sequence, channel, INT32_MAX);
}

template <class Channels>
void run_with(const ConvProblem& p, const Launch& launch) {
  constexpr auto kKernel = short_conv_kernel<Channels>;
  const int slabs = ceil_div(p.channels, kConvThreads * Channels::kChannels);
  const int64_t rows = p.sequences + (p.cu_seqlens.present() ? kPaddingRows : 0);
  if (rows == 0) return;
  start<kKernel>({rows * slabs, kConvThreads, 0, runs_sm90_code<kKernel>(launch.device)}, launch,
                 Params{Divisor(slabs), p});
}

}  // namespace

void run_short_sequences(const ConvProblem& p, const Launch& launch) {
  if (try_decoding_kernel(p, launch)) return;
  if (!has_packed_windows(p)) return run_with<OneChannel>(p, launch);
  if (p.x.dtype == DType::kFloat16) return run_with<FourChannels<__half>>(p, launch);
  run_with<FourChannels<__nv_bfloat16>>(p, launch);
}

}  // namespace gdn::cuda::portable
