// What a lane of the portable sweep reads from device memory and writes to it. Its two channels are
// neighbours.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/jobs.cuh"

namespace gdn::cuda::portable::sweep {

// The first of this thread's two channels.
__device__ __forceinline__ int first_channel() { return threadIdx.x / kRuns * 2; }

// A lane's two channels of its run, in one tensor. Missing elements are zero.
template <bool kMayBeFloat32>
class RunRows {
 public:
  struct Bits {
    uint32_t at[kRun][kMayBeFloat32 ? 2 : 1];
  };

  // The run starts at `token` of the job, and has `count` tokens.
  __device__ __forceinline__ RunRows(const Params& params, const Job& job, int tensor, int token,
                                     int count)
      : dtype_(params.views[tensor].dtype),
        step_(params.row_bytes[tensor]),
        count_(count),
        first_(stepped(job.rows[tensor], token, step_) + first_channel() * (is_wide() ? 4 : 2)) {}

  // Nothing waits for the loads until widen().
  __device__ __forceinline__ Bits load(uint64_t policy) const {
    Bits bits{};
    const auto load_words = [&]<int kWords>() {
      for_each_row(
          [&](int i, char* row, bool exists) { load_if<kWords>(bits.at[i], row, exists, policy); });
    };
    is_wide() ? load_words.template operator()<kMayBeFloat32 ? 2 : 1>()
              : load_words.template operator()<1>();
    return bits;
  }

  __device__ __forceinline__ static void widen(const Bits& bits, DType dtype, Run& first,
                                               Run& second) {
    const auto each = [&](auto pair_of) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        const float2 pair = pair_of(bits.at[i]);
        first.at[i] = pair.x;
        second.at[i] = pair.y;
      }
    };
    if (kMayBeFloat32 && dtype == DType::kFloat32) {
      each([](const uint32_t* w) {
        return float2{__uint_as_float(w[0]), __uint_as_float(w[kMayBeFloat32])};
      });
    } else if (dtype == DType::kFloat16) {
      each([](const uint32_t* w) { return unpack<__half>(w[0]); });
    } else {
      each([](const uint32_t* w) { return unpack<__nv_bfloat16>(w[0]); });
    }
  }

  __device__ __forceinline__ void read(Runs& runs, uint64_t policy) const {
    widen(load(policy), dtype_, runs[0], runs[1]);
  }

  __device__ __forceinline__ void store(const Run& first, const Run& second,
                                        uint64_t policy) const {
    if (is_wide()) {
      return for_each_row([&](int i, char* row, bool exists) {
        store_if(row, {__float_as_uint(first.at[i]), __float_as_uint(second.at[i])}, exists,
                 policy);
      });
    }
    uint32_t words[kRun][1];
    const auto pack_as = [&]<class Element>(Element) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) words[i][0] = pack<Element>(first.at[i], second.at[i]);
    };
    dtype_ == DType::kFloat16 ? pack_as(__half{}) : pack_as(__nv_bfloat16{});
    for_each_row([&](int i, char* row, bool exists) { store_if(row, words[i], exists, policy); });
  }

 private:
  template <class Function>
  __device__ __forceinline__ void for_each_row(Function function) const {
    char* row = first_;
#pragma unroll
    for (int i = 0; i < kRun; ++i, row += step_) function(i, row, i < count_);
  }

  __device__ __forceinline__ bool is_wide() const {
    return kMayBeFloat32 && dtype_ == DType::kFloat32;
  }

  DType dtype_;
  int step_;
  int count_;
  char* first_;
};

using KeyRows = RunRows<false>;
using GateRows = RunRows<true>;

// A lane's two rows of S or dS', on their way from a saved transpose.
class SavedRows {
 public:
  __device__ __forceinline__ SavedRows(const SegmentMatrices& layout, const char* matrix,
                                       uint64_t policy) {
    const int frag = threadIdx.x / kWarpSize, pair = lane_id() / 4;
    char* mine = const_cast<char*>(matrix) + frag * kFragmentBytes + pair / 4 * kFragmentBytes / 2 +
                 column_of(0) * 16 + pair % 4 * 4;
    const int rows = frag < layout.columns ? layout.rows : 0;
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) {
      char* row = stepped(mine, n, layout.columns * kFragmentBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        load_if<1>(&words_[n][i], row + (i % 2 + i / 2 * 8) * 16, n < rows, policy);
    }
  }

  __device__ __forceinline__ void widen(Frag16 (&rows)[kHeadFrags]) const {
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) {
      rows[n] = make_frag([&](int e) {
        const float2 pair = unpack<__nv_bfloat16>(words_[n][token_of(0, e)]);
        return channel_of(e) == 0 ? pair.x : pair.y;
      });
    }
  }

 private:
  uint32_t words_[kHeadFrags][4] = {};
};

// The block asks L2 for a chunk of q.
__device__ __forceinline__ void prefetch_queries(const Params& params, const Job& job, int chunk) {
  constexpr int kLine = 128;
  const int token = chunk * kTokens + threadIdx.x / 2, byte = threadIdx.x % 2 * kLine;
  if (threadIdx.x < 2 * kTokens && token < job.span.length &&
      byte < 2 * params.backward.problem.forward.key_dim)
    prefetch_to_l2(stepped(job.rows[kQueries], token, params.row_bytes[kQueries]) + byte);
}

// Likewise for S and dS'.
__device__ __forceinline__ void prefetch_states(const Params& params, const Job& job) {
  const SegmentMatrices& layout = params.backward.d_states;
  const int byte = threadIdx.x * (kHeadFrags * kHeadFrags * kFragmentBytes / kThreads);
  if (byte >= layout.rows * layout.columns * kFragmentBytes) return;
  prefetch_to_l2(job.state + byte);
  prefetch_to_l2(job.d_state + byte);
}

}  // namespace gdn::cuda::portable::sweep
