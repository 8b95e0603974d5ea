// One channel of a run of N tokens, held by one thread: its part of the gradients of q, k and the
// gates, in float32.
//
// Here q has its factor scale p and k its factor beta r, a_i = exp(g_i), and a(j, i] is the product
// of a_t over j < t <= i. With S the state before the run and D its gradient after it, tensor cores
// supply, for this channel's rows of both:
//
//   attended = dO S^T      recalled = X S^T      written = E D^T      through = S D^T
//
// and, for all channels, F = dO E^T and H = X E^T. Then, with w_ij = F_ij q_i - H_ij k_i and n the
// last token:
//
//   dq_i = a(-1, i] attended_i + sum(j <= i) F_ij a(j, i] k_j
//   dk_i = a(i, n] written_i - a(-1, i] recalled_i - sum(j < i) H_ij a(j, i] k_j
//          + sum(l > i) w_li a(i, l] + F_ii q_i
//
// Token t's gate scales every path that starts before t and ends at t or later:
//
//   dg_t = a(-1, n] through + sum(i >= t) a(-1, i] (q_i attended_i - k_i recalled_i)
//          + sum(j < t) a(j, n] k_j written_j + sum(j < t <= i) w_ij a(j, i] k_j
//
// Every term holds a_t, so the sum is accurate however strong the gate is. S acts as a token before
// the first, with a key of one, and with attended and recalled as its columns of F and H.
#pragma once

#include "cuda/primitives/sm80/global_matrix.cuh"

namespace gdn::cuda::portable {

// N numbers in shared memory, aligned to 16 bytes.
template <int N>
__device__ __forceinline__ Floats<N> floats_at(const float (&first)[N]) {
  Floats<N> floats;
#pragma unroll
  for (int i = 0; i < N; i += 4) {
    const float4 four = *reinterpret_cast<const float4*>(first + i);
    floats.at[i] = four.x;
    floats.at[i + 1] = four.y;
    floats.at[i + 2] = four.z;
    floats.at[i + 3] = four.w;
  }
  return floats;
}

template <int N>
struct ColumnGradients {
  Floats<N> q, k, g;
};

template <int N>
struct ChannelColumn {
  Floats<N> q, k, a;

  // The gradients are this, and add_token() for each token.
  __device__ __forceinline__ ColumnGradients<N> from_state(const Floats<N>& attended,
                                                           const Floats<N>& recalled,
                                                           float through) const {
    ColumnGradients<N> d{};
    add_paths(d, 0, 1.0F, attended, recalled, through);
    return d;
  }

  // f and h are column j of F and H.
  __device__ __forceinline__ void add_token(ColumnGradients<N>& d, int j, const Floats<N>& f,
                                            const Floats<N>& h, float written) const {
    d.q.at[j] += f.at[j] * k.at[j];
    d.k.at[j] += f.at[j] * q.at[j];
    d.k.at[j] += add_paths(d, j + 1, k.at[j], f, h, written);
  }

  // The sum of the paths from S to the run's tokens.
  __device__ __forceinline__ float reads(const Floats<N>& attended,
                                         const Floats<N>& recalled) const {
    float sum = 0;
#pragma unroll
    for (int i = N - 1; i >= 0; --i)
      sum = (sum + q.at[i] * attended.at[i] - k.at[i] * recalled.at[i]) * a.at[i];
    return sum;
  }

  // And of those from its tokens to D.
  __device__ __forceinline__ float writes(const Floats<N>& written) const {
    float sum = k.at[0] * written.at[0];
#pragma unroll
    for (int j = 1; j < N; ++j) sum = sum * a.at[j] + k.at[j] * written.at[j];
    return sum;
  }

 private:
  // Adds the paths from a key just before token `first`, and returns that key's gradient.
  __device__ __forceinline__ float add_paths(ColumnGradients<N>& d, int first, float key,
                                             const Floats<N>& f, const Floats<N>& h,
                                             float written) const {
    float decayed[N];
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i < first) continue;
      decayed[i] = key *= a.at[i];
      d.q.at[i] += f.at[i] * key;
      d.k.at[i] -= h.at[i] * key;
    }
    float d_key = written;
#pragma unroll
    for (int i = N - 1; i >= 0; --i) {
      if (i < first) continue;
      d_key = d_key + f.at[i] * q.at[i] - h.at[i] * k.at[i];
      d.g.at[i] += decayed[i] * d_key;
      d_key *= a.at[i];
    }
    return d_key;
  }
};

}  // namespace gdn::cuda::portable
