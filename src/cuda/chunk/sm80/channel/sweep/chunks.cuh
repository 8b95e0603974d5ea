// The gradients of a segment with channel gates, for 16-bit heads of up to 128 x 128. Once the
// scans have left E and X, segments are independent, and so are their channels.
//
// A thread block takes a segment and a value head at a time, and each of eight warps 16 channels.
// Chunks here are 32 tokens. The warp *sweeps* forward to find its rows of the state before each
// chunk, and then back with the state's gradient. In the notation of ../kernel.cuh, with the factor
// scale p in Q and beta r in K:
//
//   S = diag(exp(c_last)) S + K-^T E        D = diag(exp(c_last)) D + Q+^T dO - K+^T X
//
// On the way back it forms the products that ../column.cuh lists, for the whole chunk. It then
// narrows them to each half, by adding what the other half writes or reads, and likewise to each
// run of eight tokens. A lane finishes two channels of one run by itself. Every factor is a decay,
// so any gates are as accurate, and take as long, as any others.
//
// This file has the arithmetic. kernel.cu feeds it on any GPU, and sm90/channel_gradients on
// Hopper. Products is how they multiply by a StripMatrix:
//
//   begin(registers...)    hands over the sums and left operands
//   add<kTransposed>(...)  starts sum += a b, or sum += a b^T
//   end(registers...)      waits, and takes them back
#pragma once

#include "cuda/chunk/sm80/channel/sweep/layout.cuh"
#include "cuda/chunk/sm80/channel/sweep/ptx.cuh"

namespace gdn::cuda::portable::sweep {

// The whole decays of a lane's two channels: of the other run in its half of the chunk, and of the
// other half.
struct RunDecays {
  AlongRows<float> other[2] = {{1, 1}, {1, 1}};

  __device__ __forceinline__ explicit RunDecays(const Columns& columns) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      float own = 1;
#pragma unroll
      for (const float a : columns[c].a.at) own *= a;
      other[0].at[c] = __shfl_xor_sync(kAllLanes, own, 1);
      other[1].at[c] = __shfl_xor_sync(kAllLanes, own * other[0].at[c], 2);
    }
  }

  // The chunk's.
  __device__ __forceinline__ AlongRows<float> whole() const {
    return other[1] * AlongRows<float>(__shfl_xor_sync(kAllLanes, other[1].at[0], 2),
                                       __shfl_xor_sync(kAllLanes, other[1].at[1], 2));
  }

  // At level 0 a run's neighbour is the other run, and at level 1 the other half.
  __device__ __forceinline__ static bool is_later(int level) { return lane_id() >> level & 1; }

  // The neighbour's decay if it comes first, or else one; and the other way round.
  __device__ __forceinline__ AlongRows<float> before(int level) const {
    return {is_later(level) ? other[level].at[0] : 1, is_later(level) ? other[level].at[1] : 1};
  }
  __device__ __forceinline__ AlongRows<float> after(int level) const {
    return {is_later(level) ? 1 : other[level].at[0], is_later(level) ? 1 : other[level].at[1]};
  }

  // The decay between the run and the chunk's middle.
  __device__ __forceinline__ AlongRows<float> toward_middle() const {
    const bool is_outer = is_later(0) == is_later(1);
    return {is_outer ? other[0].at[0] : 1, is_outer ? other[0].at[1] : 1};
  }
};

template <class Products>
class Sweep {
  using TokenOperand = Operand16[kTokenFrags];

  // The products of ../column.cuh.
  struct Sums {
    Frag16 attended[kTokenFrags], recalled[kTokenFrags], written[kTokenFrags];
  };

  // The transposes of Q+, -K+ and K-, with c summed over a run, and in the end over the chunk.
  struct Operands {
    TokenOperand query, erase, write;
  };

 public:
  // S before a chunk, and D after it. Registers do not hold D in float32 between chunks.
  StateOperand state, d_state;

  __device__ __forceinline__ static void round(StateOperand& rounded, const StateSums& rows) {
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) rounded[n] = to_left<BFloat16>(rows[n]);
  }

  // Takes S through a chunk. The columns need no q.
  __device__ __forceinline__ static void advance(StateSums& carried, const Columns& columns,
                                                 const ValueRows& e) {
    const RunDecays decays(columns);
    TokenOperand write;
    form_write(write, columns, decays.after(0) * decays.after(1));
    scale_rows(carried, decays.whole());
    Products::begin(carried, write);
    Products::template add<true>(carried, write, e);
    Products::end(carried, write);
  }

  // A chunk of the way back calls the rest in order. Every warp must have stored its scores before
  // any reads them, and have read them before any stores the next.

  __device__ __forceinline__ void begin() {
    Frag16 overlap{};
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) multiply_add(overlap, state[n], transposed(d_state[n]));
    through_ = diagonal_of(overlap);
  }

  // Each warp forms one fragment of F or H.
  __device__ __forceinline__ static Frag16 form_scores(const ChunkValues& values, int warp) {
    StateOperand upstream;
    if (warp % 2 != 0) {
#pragma unroll
      for (int n = 0; n < kHeadFrags; ++n) upstream[n] = values.x.left_transposed(n, warp / 2 % 2);
    } else {
#pragma unroll
      for (int n = 0; n < kHeadFrags; ++n) upstream[n] = values.d_o.left(warp / 2 % 2, n);
    }
    Frag16 product[1] = {};
    Products::begin(product, upstream);
    Products::template add<false>(product, upstream, values.e, warp / 4);
    Products::end(product, upstream);
    return product[0];
  }

  __device__ __forceinline__ static void store_scores(BothScores& both, const Frag16& product,
                                                      int warp) {
    const int i = warp / 2 % 2, j = warp / 4;
    Scores& scores = warp % 2 != 0 ? both.h : both.f;
    const int row_run = lane_id() / 8, column_run = own_run();
    const Operand16 rounded = to_left<BFloat16>(product);
#pragma unroll
    for (int level = 0; level < 2; ++level) {
      scores.between[level].store(i, j, rounded,
                                  row_run > column_run && (row_run ^ column_run) / 2 == level);
    }
    if (row_run != column_run) return;
    float* corner = &scores.within[row_run].column[4 * j][4 * i + lane_id() / 4 % 2];
#pragma unroll
    for (int e = 0; e < 8; ++e) corner[token_of(0, e) * kRun + 2 * channel_of(e)] = product.x[e];
  }

  // Calls meanwhile() before it waits.
  template <class Function>
  __device__ __forceinline__ void multiply_states(const ChunkValues& values, Function meanwhile) {
    sums_ = {};
    auto& [attended, recalled, written] = sums_;
    Products::begin(attended, recalled, written, state, d_state);
    Products::template add<true>(attended, state, values.d_o);
    Products::template add<false>(recalled, state, values.x);
    Products::template add<false>(written, d_state, values.e);
    meanwhile();
    Products::end(attended, recalled, written, state, d_state);
  }

  // Calls await_scores(level) before it reads those of level 1, and then of level 0.
  template <class Function>
  __device__ __forceinline__ void form_gradients(Gradients& d, const Columns& columns,
                                                 const BothScores& scores, Function await_scores) {
    const RunDecays decays(columns);
    narrow_through<1>(through_, sums_, columns, decays);
    await_scores(1);
    form_operands(operands_, columns);
    TokenOperand keys, queries;
    choose_keys(keys, operands_, 1);
    scale_rows(keys, keys, decays.toward_middle());
    scale_rows(queries, operands_.query, decays.toward_middle());
    narrow_sums<1>(sums_, decays, queries, keys, scores);
    narrow_through<0>(through_, sums_, columns, decays);
    await_scores(0);
    choose_keys(keys, operands_, 0);
    narrow_sums<0>(sums_, decays, operands_.query, keys, scores);
    scale_rows(operands_.query, operands_.query, decays.before(0) * decays.before(1));
    scale_rows(operands_.erase, operands_.erase, decays.before(0) * decays.before(1));
    decay_ = decays.whole();

#pragma unroll
    for (int c = 0; c < 2; ++c)
      d[c] = columns[c].from_state(run_of(sums_.attended, c), run_of(sums_.recalled, c),
                                   through_.at[c]);
#pragma unroll
    for (int j = 0; j < kRun; ++j) {
      const Run f = floats_at(scores.f.within[own_run()].column[j]);
      const Run h = floats_at(scores.h.within[own_run()].column[j]);
#pragma unroll
      for (int c = 0; c < 2; ++c)
        columns[c].add_token(d[c], j, f, h, run_of(sums_.written, c).at[j]);
    }
  }

  // Takes D back through the chunk.
  __device__ __forceinline__ void retreat(const ChunkValues& values) {
    StateSums carried;
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) carried[n] = scaled_rows(to_frag(d_state[n]), decay_);
    Products::begin(carried, operands_.query, operands_.erase);
    Products::template add<false>(carried, operands_.query, values.d_o);
    Products::template add<true>(carried, operands_.erase, values.x);
    Products::end(carried, operands_.query, operands_.erase);
    round(d_state, carried);
  }

 private:
  __device__ __forceinline__ static void to_operand(TokenOperand& operand, const Runs& runs) {
#pragma unroll
    for (int s = 0; s < kTokenFrags; ++s) {
      operand[s] = to_left<BFloat16>(
          make_frag([&](int e) { return runs[channel_of(e)].at[token_of(s, e)]; }));
    }
  }

  __device__ __forceinline__ static Run run_of(const Frag16 (&frags)[kTokenFrags], int channel) {
    Run run;
#pragma unroll
    for (int i = 0; i < kRun; ++i) run.at[i] = frags[i / 4].x[i / 2 % 2 * 4 + channel * 2 + i % 2];
    return run;
  }

  // K-, with the decay `later` after the run.
  __device__ __forceinline__ static void form_write(TokenOperand& write, const Columns& columns,
                                                    AlongRows<float> later) {
    Runs keys;
#pragma unroll
    for (int i = 2 * kRun - 1; i >= 0; --i) {
      keys[i % 2].at[i / 2] = columns[i % 2].k.at[i / 2] * later.at[i % 2];
      later.at[i % 2] *= columns[i % 2].a.at[i / 2];
    }
    to_operand(write, keys);
  }

  __device__ __forceinline__ static void form_operands(Operands& operands, const Columns& columns) {
    Runs queries, keys;
    float earlier[2] = {1, 1};
#pragma unroll
    for (int i = 0; i < 2 * kRun; ++i) {
      const ChannelColumn<kRun>& column = columns[i % 2];
      earlier[i % 2] *= column.a.at[i / 2];
      queries[i % 2].at[i / 2] = column.q.at[i / 2] * earlier[i % 2];
      keys[i % 2].at[i / 2] = -column.k.at[i / 2] * earlier[i % 2];
    }
    to_operand(operands.query, queries);
    to_operand(operands.erase, keys);
    form_write(operands.write, columns, {1, 1});
  }

  template <int N>
  __device__ __forceinline__ static void scale_rows(Frag16 (&frags)[N],
                                                    const AlongRows<float>& factor) {
#pragma unroll
    for (Frag16& frag : frags) frag = scaled_rows(frag, factor);
  }

  __device__ __forceinline__ static void scale_rows(TokenOperand& scaled, const TokenOperand& given,
                                                    const AlongRows<float>& factor) {
#pragma unroll
    for (int i = 0; i < 4 * kTokenFrags; ++i) {
      scaled[i / 4].plane[0][i % 4] = multiply_pairs(
          given[i / 4].plane[0][i % 4], pack<__nv_bfloat16>(factor.at[i % 2], factor.at[i % 2]));
    }
  }

  // Between two neighbours, only the earlier one's keys write and only the later one's read.
  __device__ __forceinline__ static void choose_keys(TokenOperand& keys, const Operands& operands,
                                                     int level) {
#pragma unroll
    for (int i = 0; i < 4 * kTokenFrags; ++i) {
      const uint32_t erase = operands.erase[i / 4].plane[0][i % 4];
      const uint32_t write = operands.write[i / 4].plane[0][i % 4];
      keys[i / 4].plane[0][i % 4] = RunDecays::is_later(level) ? erase : write;
    }
  }

  // These two narrow the products from a chunk to its halves (level 1), or from those to their runs
  // (level 0). What a later neighbour reads of S, or an earlier one writes to D, passes through.
  template <int kLevel>
  __device__ __forceinline__ static void narrow_through(AlongRows<float>& through, const Sums& sums,
                                                        const Columns& columns,
                                                        const RunDecays& decays) {
#pragma unroll
    for (int c = 0; c < 2; ++c) {
      const float reads = columns[c].reads(run_of(sums.attended, c), run_of(sums.recalled, c));
      const float writes = columns[c].writes(run_of(sums.written, c));
      float paths = RunDecays::is_later(kLevel) ? reads : writes;
      if constexpr (kLevel == 1) {
        paths *= decays.toward_middle().at[c];
        paths += __shfl_xor_sync(kAllLanes, paths, 1);
      }
      through.at[c] = through.at[c] * decays.other[kLevel].at[c] +
                      __shfl_xor_sync(kAllLanes, paths, 1 << kLevel);
    }
  }

  template <int kLevel>
  __device__ __forceinline__ static void narrow_sums(Sums& sums, const RunDecays& decays,
                                                     TokenOperand& queries, TokenOperand& keys,
                                                     const BothScores& scores) {
    scale_rows(sums.attended, decays.before(kLevel));
    scale_rows(sums.recalled, decays.before(kLevel));
    scale_rows(sums.written, decays.after(kLevel));
    Products::begin(sums.attended, sums.recalled, sums.written, queries, keys);
    Products::template add<true>(sums.attended, keys, scores.f.between[kLevel]);
    Products::template add<true>(sums.recalled, keys, scores.h.between[kLevel]);
    Products::template add<false>(sums.written, queries, scores.f.between[kLevel]);
    Products::template add<false>(sums.written, keys, scores.h.between[kLevel]);
    Products::end(sums.attended, sums.recalled, sums.written, queries, keys);
  }

  AlongRows<float> through_{0, 0}, decay_{0, 0};
  Sums sums_;
  Operands operands_;
};

}  // namespace gdn::cuda::portable::sweep
