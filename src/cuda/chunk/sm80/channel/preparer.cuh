// The warps that turn a chunk's q, k and gates into Q+, K+, K- and both Gram matrices. kernel.cuh
// has the notation, and decays.cuh says which elements a lane holds.
#pragma once

#include "cuda/chunk/sm80/channel/decays.cuh"
#include "cuda/chunk/sm80/channel/kernel.cuh"
#include "cuda/chunk/sm80/channel/pieces.cuh"
#include "cuda/rule/channel_gates.cuh"

namespace gdn::cuda::portable {

// With beta on the rows, it takes the chunks from the last to the first.
template <class Pipeline, BetaSide kSide>
class Preparer {
  using P = typename Pipeline::Operands;
  using Chunk = typename Pipeline::Chunk;

  static constexpr int kSliceChannels = kTeamWarps * kWarpSize;
  static constexpr int kSlices = Pipeline::kChannels / kSliceChannels;

  static constexpr bool kLoadsEarly = Pipeline::kTeamsInvert;  // others lack the registers
  static constexpr int kStepTokens = kSide == BetaSide::kRows ? -kFragSide : kFragSide;

 public:
  __device__ __forceinline__ Preparer(const Pipeline& pipeline, const RuleProblem& p,
                                      const ScanInputs& inputs, const Task& task, int warp)
      : pipeline_(pipeline),
        p_(p),
        inputs_(inputs),
        length_(task.span.length),
        team_(Pipeline::kMostTeams == 1 ? 0 : warp / kTeamWarps),
        warp_(warp % kTeamWarps),
        q_(inputs.q.address(task.span, p.key_head_of(task.head), first_channel(0))),
        k_(inputs.k.address(task.span, p.key_head_of(task.head), first_channel(0))),
        g_(inputs.g.address(task.span, task.head, first_channel(0))),
        betas_(p, task.span, task.head),
        activation_(inputs.gates, task.head) {}

  // The warp's whole work. Without kWithQueries it leaves out Q+ and P.
  template <bool kWithQueries>
  __device__ __forceinline__ void run() {
    const int steps = ceil_div(length_, kFragSide);
    const auto first_token = [&](int step) {
      if (step >= steps) return length_;
      return (kSide == BetaSide::kRows ? steps - 1 - step : step) * kFragSide;
    };
    load<kWithQueries>(first_token(team_), 0);
    __syncwarp();
    for (int slice = 0; slice < kSlices; ++slice) {
      const int channel = slice * kSliceChannels + warp_ * kWarpSize + lane_id();
      biases()[channel] = activation_.bias(channel, p_.key_dim);
    }
    __syncwarp();
#pragma unroll 1
    for (int step = team_; step < steps; step += pipeline_.teams()) {
      Chunk& chunk = pipeline_.claim(step);
#pragma unroll 1
      for (int slice = 0; slice < kSlices; ++slice) {
        TokenPair q = {}, k, g;
        const auto load_next = [&] {
          load<kWithQueries>(first_token(step + (slice + 1) / kSlices * pipeline_.teams()),
                             (slice + 1) % kSlices);
        };
        take_loaded(chunk, k, g, first_token(step), slice);
        if (kWithQueries) next_q_.widen(P::kPlanes == 1 ? p_.k.dtype : p_.q.dtype, q);
        if (kLoadsEarly) load_next();
        if (p_.normalize_qk) {
          store_squares(chunk, kKeys, k, slice);
          if (kWithQueries) store_squares(chunk, kQueries, q, slice);
        }
        store(chunk, DecayedChunk<P, kWithQueries>(q, k, g), slice);
        if (!kLoadsEarly) load_next();
        if (slice == kSlices - 1) pipeline_.template publish<kSide>(p_, step, steps, team_, warp_);
      }
    }
  }

 private:
  __device__ __forceinline__ int first_channel(int slice) const {
    return slice * kSliceChannels + warp_ * kWarpSize + lane_id() % 4 * kPiece;
  }

  __device__ __forceinline__ bool brings_beta() const { return warp_ == kTeamWarps - 1; }

  __device__ __forceinline__ float* biases() const {
    return shared_storage<typename Pipeline::Shared>().bias[team_];
  }

  __device__ __forceinline__ static void store_piece(float* target, const Floats<kPiece>& piece) {
    const float* x = piece.at;
    reinterpret_cast<float4*>(target)[0] = {x[0], x[1], x[2], x[3]};
    reinterpret_cast<float4*>(target)[1] = {x[4], x[5], x[6], x[7]};
  }

  // Starts loading a slice of the chunk that starts at token `first`.
  template <bool kWithQueries>
  __device__ __forceinline__ void load(int first, int slice) {
    const auto for_each_tensor = [&](auto function) {
      const auto place_in = [&](char* tensor) {
        return PiecePlace{tensor, slice * kSliceChannels, first + row_token(0), length_,
                          first_channel(slice)};
      };
      function(next_g_, inputs_.g, place_in(g_));
      function(next_k_, inputs_.k, place_in(k_));
      if (kWithQueries) function(next_q_, inputs_.q, place_in(q_));
    };
    for_each_tensor([](auto& pieces, const auto&...) { pieces.clear(); });
    if (inputs_.whole_pieces) {
      for_each_tensor(
          [](auto& pieces, const auto&... where) { pieces.load(where..., 4 * kStepTokens); });
    } else {
#pragma unroll 1
      for (int i = 0; i < kPiece; ++i)
        for_each_tensor([&](auto& pieces, const auto&... where) { pieces.shift_in(where..., i); });
    }
    next_beta_ = brings_beta() ? betas_.load(p_, first + lane_id() % kFragSide) : RawGates{};
  }

  // Waits for load(). Beta goes to the chunk, and g is left as logs of decays.
  __device__ __forceinline__ void take_loaded(Chunk& chunk, TokenPair& k, TokenPair& g, int first,
                                              int slice) const {
    next_g_.widen(inputs_.gates.raw.dtype, g);
    if (activation_.applies()) {
      const auto* bias = reinterpret_cast<const float4*>(biases() + first_channel(slice));
      const float4 low = bias[0], high = bias[1];
      const float of_channel[] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
      float x[2 * kPiece];
#pragma unroll
      for (int i = 0; i < 2 * kPiece; ++i)
        x[i] = g[i / kPiece].at[i % kPiece] + of_channel[i % kPiece];
      activation_.activate(x);
#pragma unroll
      for (int i = 0; i < 2 * kPiece; ++i)
        g[i / kPiece].at[i % kPiece] = first + row_token(0) + i / kPiece < length_ ? x[i] : 0;
    }
    next_k_.widen(p_.k.dtype, k);

    if (brings_beta() && lane_id() < kFragSide)
      chunk.shares.beta[lane_id()] = GateReader::beta(p_, next_beta_);
  }

  // Stores this warp's share of the squares. Later slices add to the first.
  __device__ __forceinline__ void store_squares(Chunk& chunk, int side, const TokenPair& x,
                                                int slice) const {
    const AlongRows<float> squares = dots(x, x);
    if (lane_id() % 4 != 0) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float& share = chunk.shares.squares[side * kFragSide + row_token(0) + row][warp_];
      share = slice == 0 ? squares.at[row] : share + squares.at[row];
    }
  }

  // Likewise of its pairs.
  __device__ __forceinline__ void store_pairs(Chunk& chunk, const Frag16& pairs, int slice) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      auto& share =
          reinterpret_cast<float4&>(chunk.shares.pairs[warp_][row_token(0) + row][column_token(0)]);
      const float* x = pairs.x + 2 * row;
      float4 sum{x[0], x[4], x[1], x[5]};
      if (slice > 0) sum = {sum.x + share.x, sum.y + share.y, sum.z + share.z, sum.w + share.w};
      share = sum;
    }
  }

  template <bool kWithQueries>
  __device__ __forceinline__ void store(Chunk& chunk, const DecayedChunk<P, kWithQueries>& decayed,
                                        int slice) const {
    store_pairs(chunk, decayed.pairs, slice);
    const int channel = first_channel(slice);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      if (kWithQueries) chunk.query.store(row_token(0) + row, channel, decayed.query[row]);
      chunk.read.store(row_token(0) + row, channel, decayed.read[row]);
      chunk.write.store(row_token(0) + row, channel, decayed.write[row]);
    }
    Floats<kPiece> decay;
#pragma unroll
    for (int i = 0; i < kPiece; ++i) decay.at[i] = fast_exp2(2 * decayed.total.at[i]);
    if (row_token(0) == 0) store_piece(chunk.decay + channel, decay);
  }

  const Pipeline pipeline_;
  const RuleProblem& p_;
  const ScanInputs& inputs_;
  const int length_;
  const int team_;
  const int warp_;                       // in the team
  char *const q_, *const k_, *const g_;  // this thread's pieces of the task's first token
  const GateReader betas_;
  const ChannelActivation activation_;
  Pieces<2, P::kPlanes == 2> next_q_, next_k_;
  Pieces<2, true> next_g_;

  RawGates next_beta_;
};

}  // namespace gdn::cuda::portable
