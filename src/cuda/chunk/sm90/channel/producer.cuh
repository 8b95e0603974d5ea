// A warpgroup that turns a chunk's q, k and gates into its factors, in place. kernel.cuh has the
// symbols.
//
// Warp w has tokens 8 w to 8 w + 7 and lane l channels 4 l to 4 l + 3, so a running sum of gates
// stays within a thread until the four warps add their totals.
//
// For any row m, the Gram matrices are the lower triangles of one product:
//
//   [K; Q] * exp(c - m)   times   (K * exp(m - c))^T
//
// The first pass takes as m the row of c in the chunk's middle. The chunk *fits* if no operand then
// leaves bfloat16's range, as for all gates of at least -5. If it does not, the pairs that cross
// the middle are still right, since none of their factors exceeds one. The next pass treats each
// half likewise, and replaces the pairs within the halves. After at most six, m is c itself.
#pragma once

#include "cuda/chunk/sm90/channel/scalars.cuh"
#include "cuda/rule/channel_gates.cuh"
#include "cuda/rule/inverse.cuh"

namespace gdn::cuda::hopper::channel {

inline constexpr int kWarpTokens = kTokens / kWarpgroupWarps;

// A number for each of a lane's channels.
struct alignas(16) Channels {
  float at[kLaneChannels];
};

template <class Function>
__device__ __forceinline__ Channels make_channels(Function element) {
  return {{element(0), element(1), element(2), element(3)}};
}

__device__ __forceinline__ Channels widened(uint2 bits) {
  const float2 first = unpack<__nv_bfloat16>(bits.x), second = unpack<__nv_bfloat16>(bits.y);
  return {{first.x, first.y, second.x, second.y}};
}

template <class Function>
__device__ __forceinline__ uint2 rounded(Function element) {
  return {pack<__nv_bfloat16>(element(0), element(1)), pack<__nv_bfloat16>(element(2), element(3))};
}

// A thread's channels of its warp's tokens, in the matrices that pairs of tiles hold.
class LaneRows {
 public:
  __device__ __forceinline__ explicit LaneRows(int warp)
      : offset_(lane_id() / 16 * sizeof(Tile) + warp * kWarpTokens * kSwizzledRowBytes +
                lane_id() % 16 * sizeof(uint2)) {
    // ptxas sees through anything else, and keeps all eight offsets from one use to the next.
    offset_ = __shfl_sync(kAllLanes, offset_, lane_id());
  }

  __device__ __forceinline__ uint2& operator()(Tile* tiles, int half, int token) const {
    return *reinterpret_cast<uint2*>(reinterpret_cast<char*>(from_half(tiles, half)) +
                                     (offset_ ^ token * sizeof(uint4)) + token * kSwizzledRowBytes);
  }

 private:
  uint32_t offset_;
};

template <bool kReversed>
class Producer {
  using P = BFloat16;
  using Sums = Channels[kWarpTokens];  // of the gates from the warp's first token on, base 2

  // Warps 0 and 1 each have a row of the fragments of gram(K, K), and warps 2 and 3 of gram(Q, K).
  struct GramRow {
    Frag16 left;  // only in the second row
    Frag16 diagonal;
  };

 public:
  __device__ __forceinline__ Producer(const Params& params, int index, int warp)
      : params_(params), p_(params.problem), index_(index), warp_(warp) {}

  __device__ __forceinline__ void run() const {
#pragma unroll 1
    for (Step step{static_cast<uint32_t>(index_)};; step.number += kProducers) {
      StepSlot& slot = step.slot();
      slot.loaded.wait(step.parity());
      const int kind = uniform<int>(slot.job.kind);
      if (kind == Job::kOwn || kind == Job::kGive) {
        produce(step);
        publish_to_async_units();
      }
      in_one_lane([&] {
        slot.ready.arrive();
        if (kind == Job::kGive || kind == Job::kStop)
          slot.done.arrive_for(kDoneArrivals / kWarpgroupWarps);
      });
      if (kind == Job::kStop) return;
    }
  }

 private:
  static constexpr int kTokenWarp = 3;  // it forms the tokens' factors
  static constexpr int kDecayWarp = 2;

  __device__ __forceinline__ ProducerNotes& notes() const { return shared().notes[index_]; }
  __device__ __forceinline__ Tile* scratch() const { return from_half(shared().scratch, index_); }
  __device__ __forceinline__ Channels& total_of(int warp) const {
    return reinterpret_cast<Channels*>(notes().totals[warp])[lane_id()];
  }
  __device__ __forceinline__ int barrier() const { return 1 + index_; }
  __device__ __forceinline__ void meet() const { barrier_sync(barrier(), kWarpgroupThreads); }

  __device__ __forceinline__ void produce(Step step) const {
    Buffer& buffer = step.buffer();
    Sums sums;
    sum_gates(sums, step);
    find_squares(buffer);
    meet();

    if (kReversed && warp_ == kTokenWarp) store_token_factors(step);
    GramRow gram{};
    const int limit = largest_exponent();
#pragma unroll 1
    for (int half = kTokens / 2;; half /= 2) {
      const bool is_too_steep = __float2int_ru(store_gram_operands(buffer, sums, half)) > limit;
      publish_to_async_units();
      const bool fits = !barrier_any(barrier(), kWarpgroupThreads, is_too_steep);
      Frag16 product[kChunkFrags];
      wgmma_acquire();
      start_shared_product<P, kKeyFrags>(product, TileColumns(buffer.rest), TileColumns(scratch()));
      wgmma_commit();
      if (!kReversed && warp_ == kTokenWarp && half == kTokens / 2) store_token_factors(step);
      wgmma_await<0>(product);
      if (half == kTokens / 2) gram.left = product[0];
      gram.diagonal = make_frag([&](int e) {
        const float found = warp_ % 2 == 0 ? product[0].x[e] : product[1].x[e];
        return (row_of(e) ^ column_of(e)) < max(2 * half, 1) ? found : gram.diagonal.x[e];
      });
      meet();
      if ((fits && 2 * half >= kWarpTokens) || half == 0) break;
    }

    scale(gram);
    warp_ < kChunkFrags ? start_inverse(buffer, gram) : store_p(buffer, gram);
    if (kReversed && warp_ == kTokenWarp) buffer.betas()[lane_id()] = notes().betas[lane_id()];
    store_decayed(buffer, sums);
    meet();
    apply_inverse(buffer);
  }

  __device__ __forceinline__ static int first_token(const Job& job) { return job.place * kTokens; }

  // Tokens past the sequence's end come as zeros.
  __device__ __forceinline__ void sum_gates(Sums& sums, Step step) const {
    const Buffer& buffer = step.buffer();
    const int first = warp_ * kWarpTokens * kWarpSize + lane_id();
    if (params_.gates.raw.dtype == DType::kFloat32) {
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i)
        sums[i] = reinterpret_cast<const Channels*>(buffer.rest)[first + i * kWarpSize];
    } else {
#pragma unroll
      for (int i = 0; i < kWarpTokens; ++i)
        sums[i] = widened(reinterpret_cast<const uint2*>(buffer.rest)[first + i * kWarpSize]);
    }
    if (params_.gates.a_log.present()) activate(sums, step);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      sums[i] = make_channels([&](int j) {
        const float gate = max_or_nan(sums[i].at[j], kLowestGate);
        return i == 0 ? kLog2E * gate : fmaf(kLog2E, gate, sums[max(i - 1, 0)].at[j]);
      });
    }
    total_of(warp_) = sums[kWarpTokens - 1];
  }

  __device__ __forceinline__ void activate(Sums& gates, Step step) const {
    const Job& job = step.slot().job;
    const ChannelActivation activation(params_.gates, job.chain.head,
                                       a_log_of(params_, step).value());
    const Channels bias = make_channels([&](int j) { return bias_of(params_, step, j).value(); });
    float x[kWarpTokens * kLaneChannels];
#pragma unroll
    for (int i = 0; i < kWarpTokens * kLaneChannels; ++i)
      x[i] = gates[i / kLaneChannels].at[i % kLaneChannels] + bias.at[i % kLaneChannels];
    activation.activate(x);
    const int real = job.chain.span.length - first_token(job) - warp_ * kWarpTokens;
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i)
      gates[i] = make_channels([&](int j) { return i < real ? x[i * kLaneChannels + j] : 0.0F; });
  }

  // Each warp takes 16 keys or queries, and finds the diagonal of their Gram matrix.
  __device__ __forceinline__ void find_squares(const Buffer& buffer) const {
    const Tile::FragRow rows(buffer.kq[0], warp_);
    Frag16 gram{};
#pragma unroll
    for (int j = 0; j < kKeyFrags; ++j) {
      const Left<P> frag = rows.left<P>(j / kTileFrags, j % kTileFrags);
      multiply_add(gram, frag, transposed(frag));
    }
    diagonal_of(gram).store(notes().squares + warp_ * kFragSide);
  }

  // How far c may lie from m, in bits, beside the lengths of this warp's keys and queries. Their
  // largest elements then stay finite, and their smallest keep enough bits.
  __device__ __forceinline__ int largest_exponent() const {
    const int row = lane_id() % 2 * kTokens + warp_ * kWarpTokens + lane_id() / 4;
    const int length = exponent_of(notes().squares[row]) / 2;
    return __reduce_min_sync(kAllLanes, min(120 + length, 125 - max(length, 0)));
  }

  // For blocks of 2 half tokens, m is the first half's last row. Returns the largest |c - m| of
  // the warp's first and last token, which is that of all eight if they lie in one block.
  __device__ __forceinline__ float store_gram_operands(Buffer& buffer, const Sums& sums,
                                                       int half) const {
    const LaneRows rows(warp_);
    const bool is_in_first_half = (warp_ * kWarpTokens & half) == 0;
    const bool is_outermost = half == kTokens / 2 && (warp_ == 0 || warp_ == 3);
    const Channels between = is_outermost ? total_of(warp_ == 0 ? 1 : 2) : Channels{};
    Channels middle = make_channels([&](int j) {
      return is_in_first_half ? sums[kWarpTokens - 1].at[j] + between.at[j] : -between.at[j];
    });
    float largest = 0;
    for_each_token(buffer, rows, [&](int i, const Channels& k, const Channels& q) {
#pragma unroll
      for (int size = kWarpTokens; size >= 1; size /= 2) {
        if (i % size == 0 && half == size / 2) middle = sums[i + max(size / 2 - 1, 0)];
      }
      const Channels apart = make_channels([&](int j) { return sums[i].at[j] - middle.at[j]; });
      const Channels later = make_channels([&](int j) { return fast_exp2(apart.at[j]); });
      rows(buffer.rest, 0, i) = rounded([&](int j) { return k.at[j] * later.at[j]; });
      rows(buffer.rest, 1, i) = rounded([&](int j) { return q.at[j] * later.at[j]; });
      rows(scratch(), 0, i) = rounded([&](int j) { return k.at[j] * fast_exp2(-apart.at[j]); });
      if (i > 0 && i < kWarpTokens - 1) return;
#pragma unroll
      for (const float each : apart.at) largest = fmaxf(largest, fabsf(each));
    });
    return largest;
  }

  // Calls function(token, k, q). The loads run a token ahead, as the compiler cannot move them past
  // the function's stores.
  template <class Function>
  __device__ __forceinline__ static void for_each_token(Buffer& buffer, const LaneRows& rows,
                                                        Function function) {
    uint2 next_k = rows(buffer.kq, 0, 0), next_q = rows(buffer.kq, 1, 0);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const Channels k = widened(next_k), q = widened(next_q);
      if (i + 1 < kWarpTokens) {
        next_k = rows(buffer.kq, 0, i + 1);
        next_q = rows(buffer.kq, 1, i + 1);
      }
      function(i, k, q);
    }
  }

  // A lane for each token.
  __device__ __forceinline__ void store_token_factors(Step step) const {
    const Job& job = step.slot().job;
    const int token = lane_id();
    const Scalar raw = beta_of(params_, step);
    const float beta = GateReader::beta(p_, {.beta = raw.bits(), .real = raw.exists()});
    float key = 1.0F, query = 1.0F;
    if (p_.normalize_qk) {
      key = rsqrtf(notes().squares[token] + kNormEpsilon);
      query = rsqrtf(notes().squares[kTokens + token] + kNormEpsilon);
    }
    if (kReversed && job.chain.first_value == 0) {
      const int in_sequence = first_token(job) + token;
      const int64_t entry =
          int64_t{job.chain.first_segment + in_sequence / kSegment} * p_.value_heads +
          job.chain.head;
      float* norms =
          params_.norms + 2 * (entry * kSegment + in_sequence % kSegment) - token % kFragSide;
      norms[0] = key;
      norms[kFragSide] = query;
    }
    if (kReversed) notes().betas[token] = beta;
    notes().reads[token] = kReversed ? -beta * key : -key;
    notes().writes[token] = kReversed ? key : beta * key;
    notes().queries[token] = p_.scale * query;
  }

  // Makes N or P of a Gram matrix. What lies above the diagonal may be anything.
  __device__ __forceinline__ void scale(GramRow& gram) const {
    const int first = warp_ % 2 * kFragSide;
    const AlongRows<float> of_rows((warp_ < kChunkFrags ? notes().reads : notes().queries) + first);
    gram.left = scaled_rows(scaled_columns(gram.left, notes().writes), of_rows);
    gram.diagonal = scaled_rows(scaled_columns(gram.diagonal, notes().writes + first), of_rows);
  }

  // Stores a fragment of T or, from column 2 on, of P. The reverse scan wants their transposes.
  __device__ __forceinline__ static void put(Buffer& buffer, int first_column, int i, int j,
                                             const Left<P>& frag) {
    kReversed ? buffer.t_and_p()->store_transposed(j, first_column + i, frag)
              : buffer.t_and_p()->store(i, first_column + j, frag);
  }

  __device__ __forceinline__ void store_p(Buffer& buffer, const GramRow& gram) const {
    const int row = warp_ % 2;
    put(buffer, kChunkFrags, row, row, to_left<P>(lower_triangle(gram.diagonal)));
    put(buffer, kChunkFrags, row, 1 - row, row == 0 ? Left<P>{} : to_left<P>(gram.left));
  }

  // T = (I - N)^-1 has T_00 and T_11 on its diagonal, and (T_11 N_10) T_00 below. Each warp leaves
  // one of those two factors in a row of the scratch tile. Two planes have float32's range, so no
  // key is too long for the inverse.
  __device__ __forceinline__ void start_inverse(Buffer& buffer, const GramRow& gram) const {
    Left<Bf16x2> frag = to_left<Bf16x2>(invert_unit_lower<Bf16x2>(gram.diagonal));
    put(buffer, 0, warp_, warp_, plane_of(frag, 0));
    if (warp_ == 0) {
      put(buffer, 0, 0, 1, Left<P>{});
    } else {
      frag = to_left<Bf16x2>(multiply(frag, to_right(to_left<Bf16x2>(gram.left))));
    }
    scratch()->store(warp_, 0, plane_of(frag, 0));
    scratch()->store(warp_, 1, plane_of(frag, 1));
  }

  __device__ __forceinline__ static Left<P> plane_of(const Left<Bf16x2>& frag, int index) {
    const uint32_t* words = frag.plane[index];
    return {{{words[0], words[1], words[2], words[3]}}};
  }

  // T_10, or in reverse its transpose.
  __device__ __forceinline__ Left<P> corner_of_inverse() const {
    Left<P> left[2];
    Right<P> right[2];
#pragma unroll
    for (int plane = 0; plane < 2; ++plane) {
      const Left<P> lower = scratch()->template left<P>(1, plane);
      left[plane] = kReversed ? scratch()->template left_transposed<P>(0, plane) : lower;
      right[plane] = kReversed ? transposed(lower) : scratch()->template right<P>(0, plane);
    }
    Frag16 corner = multiply(left[1], right[0]);
    multiply_add(corner, left[0], right[1]);
    multiply_add(corner, left[0], right[0]);
    return to_left<P>(corner);
  }

  // Q', K', what T is about to turn into W, and the decays. No factor here exceeds one.
  __device__ __forceinline__ void store_decayed(Buffer& buffer, const Sums& sums) const {
    Channels before{}, rest = sums[kWarpTokens - 1];
#pragma unroll
    for (int other = 0; other < kWarpgroupWarps; ++other) {
      const Channels total = total_of(other);
      if (other < warp_) before = make_channels([&](int j) { return before.at[j] + total.at[j]; });
      if (other > warp_) rest = make_channels([&](int j) { return rest.at[j] + total.at[j]; });
    }
    if (warp_ == kDecayWarp) {
      const Channels decay =
          make_channels([&](int j) { return fast_exp2(before.at[j] + rest.at[j]); });
      const int lane = lane_id();
      float* first = buffer.decays() + lane / 4 * kFragSide + lane % 2 * 8 + (lane & 2);
      *reinterpret_cast<float2*>(first) = {decay.at[0], decay.at[1]};
      *reinterpret_cast<float2*>(first + 4) = {decay.at[2], decay.at[3]};
    }

    const LaneRows rows(warp_);
    for_each_token(buffer, rows, [&](int i, const Channels& k, const Channels& q) {
      const int token = warp_ * kWarpTokens + i;
      const float read = notes().reads[token], write = notes().writes[token];
      const float query = notes().queries[token];
      const Channels since =
          make_channels([&](int j) { return fast_exp2(before.at[j] + sums[i].at[j]); });
      const uint2 writing =
          rounded([&](int j) { return k.at[j] * write * fast_exp2(rest.at[j] - sums[i].at[j]); });
      rows(kReversed ? buffer.rest : buffer.kq, 0, i) =
          rounded([&](int j) { return k.at[j] * read * since.at[j]; });
      rows(buffer.kq, 1, i) = rounded([&](int j) { return q.at[j] * query * since.at[j]; });
      rows(kReversed ? buffer.kq : buffer.rest, 0, i) = writing;
    });
  }

  // Each warp forms 32 columns of W. In reverse, two of them also turn P^T into T^T P^T.
  __device__ __forceinline__ void apply_inverse(Buffer& buffer) const {
    Tile& small = *buffer.t_and_p();
    const Left<P> first = small.left<P>(0, 0), second = small.left<P>(1, 1);
    const Left<P> corner = corner_of_inverse();
    const auto apply = [&](Tile& tile, int column) {
      const Right<P> upper = tile.right<P>(0, column), lower = tile.right<P>(1, column);
      Frag16 top = multiply(first, upper), bottom = multiply(second, lower);
      multiply_add(kReversed ? top : bottom, corner, kReversed ? lower : upper);
      tile.store(0, column, to_left<P>(top));
      tile.store(1, column, to_left<P>(bottom));
    };
#pragma unroll
    for (int j = 0; j < 2; ++j) apply(buffer.kq[warp_ / 2], warp_ % 2 * 2 + j);
    if (kReversed && warp_ >= kChunkFrags) apply(small, warp_);
    if (!kReversed && warp_ == kTokenWarp) small.store(1, 0, corner);
  }

  const Params& params_;
  const RuleProblem& p_;
  int index_;
  int warp_;  // in the warpgroup
};

}  // namespace gdn::cuda::hopper::channel
