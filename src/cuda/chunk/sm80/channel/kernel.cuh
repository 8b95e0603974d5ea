// What the forward pass and the reverse scan share when each key channel has a gate of its own. As
// in ../scan/kernel.cuh, a block carries a strip of 64 or 128 value columns of one head through a
// task's chunks, which here are 16 tokens.
//
// With c the running sum of a channel's gate in a chunk, r and p the factors that normalise keys
// and queries, and * the elementwise product:
//
//   Q+ = Q * exp(c)        K+ = K * exp(c)        K- = K * exp(c_last - c)
//
//   gram(X, Y)_ij = sum_d X_id Y_jd exp(c_id - c_jd),  i >= j
//   C = strict_lower(r gram(K, K) r)        T = (I + C beta)^-1  or  (I + beta C)^-1
//   P = gram(Q, K)
//
//   warps         role
//   four, eight   *state warps* take the transposed state through each chunk, 16 value columns each
//   four, eight   *teams* of four prepare chunks in turn, each warp 32 of every 128 channels, and
//                 leave the Gram matrices in four shares; see preparer.cuh
//
// Registers allow 12 warps, so a wide strip has one team and a narrow one two. One warp of the team
// then adds up the shares and forms T, while the others wait. A lone team halves that wait by
// taking two chunks in a *round*, and forming both T at once.
//
// If the state has more than 128 keys or two planes, registers allow eight warps: one team, and
// state warps that form T for themselves.
//
//   barrier    arrives                     waits                  guards
//   kFree      the state warps             a team                 a chunk's buffer may be filled
//   kShared    a team                      its warps that form T  a round's shares are stored
//   kFilled    such a warp, or else a team the state warps        the chunk is ready
//
// Operands are bfloat16 even for float16 inputs, as decays span more than its range.
#pragma once

#include "cuda/chunk/sm80/channel/factors.cuh"
#include "cuda/chunk/sm80/channel/state.cuh"
#include "cuda/chunk/sm80/forward.hpp"
#include "cuda/chunk/sm80/schedule/carried_state.cuh"
#include "cuda/primitives/forget.cuh"

namespace gdn::cuda::portable {

template <class P, int kKeyDim>
class ChannelPipeline {
  static constexpr int kPlaneColumns = P::kPlanes * kKeyDim;
  static constexpr int kBuffers = 512 / kPlaneColumns;

  // The first two have a barrier for every buffer, and the last one for every team.
  enum Barrier { kFree = 1, kFilled = kFree + kBuffers, kShared = kFilled + kBuffers };
  static constexpr int kTeamThreads = kTeamWarps * kWarpSize;

 public:
  using Operands = P;
  using State = CarriedState<P, kKeyDim / kFragSide, 1, ChannelState<P, kKeyDim / kFragSide>>;
  static constexpr int kTokens = kFragSide;
  static constexpr int kChannels = kKeyDim;
  static constexpr bool kTeamsInvert = kBuffers == 4;
  static constexpr int kMostTeams = kTeamsInvert ? 2 : 1;
  static constexpr int kThreads = (kStateWarps + kMostTeams * kTeamWarps) * kWarpSize;

  struct Chunk {
    SharedTile<P, kTokens, kKeyDim> query, read, write;  // Q+, K+ and K-
    GramShares shares;
    StoredFactors<P> factors;
    float decay[kKeyDim];  // exp(c_last)
  };

  struct Shared {
    Chunk chunks[kBuffers];
    float bias[kMostTeams][kKeyDim];  // dt_bias
    Task tasks[2];
    Progress progress;  // the teams have no registers for it
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);

  __device__ __forceinline__ ChannelPipeline(const RuleProblem& p, const Division& division)
      : is_wide_(kTeamsInvert && (division.columns > kValueTile || joins_strips(p, division))) {}

  // Whether the block before has taken this one's strip.
  __device__ __forceinline__ bool is_needless(const Division& division) const {
    return is_wide_ && division.widening > 0 &&
           divide(blockIdx.x, division.strips).remainder % 2 == 1;
  }

  __device__ __forceinline__ int state_warps() const {
    return is_wide_ ? 2 * kStateWarps : kStateWarps;
  }
  __device__ __forceinline__ int teams() const { return is_wide_ ? 1 : kMostTeams; }

  // A state warp calls begin(), and then acquire() and release() for each step.
  __device__ __forceinline__ void begin(int steps) const {
    for (int step = -kBuffers; step < 0; ++step) release(step, steps);
  }

  __device__ __forceinline__ const Chunk& acquire(uint32_t step) const {
    barrier_sync(kFilled + step % kBuffers, filled_threads());
    return chunk(step);
  }

  __device__ __forceinline__ void release(int step, int steps) const {
    if (const int next = step + kBuffers; next < steps)
      barrier_arrive(kFree + (next & (kBuffers - 1)), free_threads());
  }

  template <BetaSide kSide>
  __device__ __forceinline__ static ChunkFactors<P> factors(const RuleProblem& p,
                                                            const Chunk& chunk) {
    if constexpr (!kTeamsInvert) return form_factors<P, kSide>(p, chunk.shares);
    return chunk.factors.load();
  }

  __device__ __forceinline__ void idle_warp(int steps) const {
    for (int step = 0; step < steps; ++step) {
      acquire(step);
      release(step, steps);
    }
  }

  // Each warp of a team calls these two for each of the team's steps.
  __device__ __forceinline__ Chunk& claim(uint32_t step) const {
    barrier_sync(kFree + step % kBuffers, free_threads());
    return chunk(step);
  }

  template <BetaSide kSide>
  __device__ __forceinline__ void publish(const RuleProblem& p, uint32_t step, uint32_t steps,
                                          int team, uint32_t warp) const {
    if constexpr (!kTeamsInvert) return barrier_arrive(kFilled + step % kBuffers, filled_threads());
    const uint32_t earlier = teams() == 1 ? step % 2 : 0;  // chunks of this round
    if (teams() == 1 && earlier == 0 && step + 1 < steps) return;
    if (warp > earlier) return barrier_arrive(kShared + team, kTeamThreads);
    barrier_sync(kShared + team, kTeamThreads);
    step += warp - earlier;
    chunk(step).factors.store(form_factors<P, kSide>(p, chunk(step).shares));
    barrier_arrive(kFilled + step % kBuffers, filled_threads());
  }

 private:
  __device__ __forceinline__ int free_threads() const {
    return state_warps() * kWarpSize + kTeamThreads;
  }
  __device__ __forceinline__ int filled_threads() const {
    return state_warps() * kWarpSize + (kTeamsInvert ? kWarpSize : kTeamThreads);
  }

  __device__ __forceinline__ static Chunk& chunk(uint32_t step) {
    return shared_storage<Shared>().chunks[step % kBuffers];
  }

  bool is_wide_;
};

// A thread block's whole work. Each role has its own loop over the tasks, so that what the compiler
// hoists out of one takes no registers from the others. The teams' first warp finds the tasks.
template <BetaSide kSide, class Pipeline, class Prepare, class Carry>
__device__ __forceinline__ void run_roles(const Pipeline& pipeline, const RuleProblem& p,
                                          const Division& division, Prepare prepare, Carry carry) {
  if (pipeline.is_needless(division)) return;
  const auto for_each_task = [](auto find, auto run) {
#pragma unroll 1
    for (int place = 0;; place = 1 - place) {
      Task& task = shared_storage<typename Pipeline::Shared>().tasks[place];
      find(task);
      barrier_sync(0, Pipeline::kThreads);
      if (task.sequence < 0) return;
      run(task, ceil_div(task.span.length, kFragSide));
    }
  };
  if (const int warp = warp_id(); warp < pipeline.state_warps()) {
    for_each_task([](Task&) {},
                  [&](const Task& task, int steps) {
                    pipeline.begin(steps);
                    if (!Pipeline::State::has_columns(p, task, warp * kFragSide))
                      return pipeline.idle_warp(steps);
                    carry(task, warp * kFragSide);
                  });
  } else {
    const int index = warp - pipeline.state_warps();
    Progress& progress = shared_storage<typename Pipeline::Shared>().progress;
    if (index == 0 && lane_id() == 0) progress = {};
    const auto find = [&](Task& task) {
      if (index != 0) return;
      __syncwarp();
      TaskFinder<kSide == BetaSide::kRows> finder(p, division, progress);
      finder.find_next(task);
      __syncwarp();
      if (lane_id() == 0) progress = finder.progress();
    };
    for_each_task(find, [&](const Task& task, int) {
      int own = index;
      forget(own);
      prepare(task, own);
    });
  }
}

inline ScanTraits channel_traits(const RuleProblem& p, bool reversed, bool writes_states) {
  const bool two_planes = operand_dtype(p) == DType::kFloat32;
  return {.reversed = reversed,
          .writes_states = writes_states,
          .two_planes = two_planes,
          .is_bfloat16 = !two_planes,
          .channel_gates = true};
}

// Calls function(a null pointer to the ChannelPipeline for a problem).
template <class Function>
void with_channel_pipeline(bool split, int key_dim, Function function) {
  const auto with_precision = [&]<class P>(P) {
    if (key_dim <= 128) return function(static_cast<ChannelPipeline<P, 128>*>(nullptr));
    function(static_cast<ChannelPipeline<P, 256>*>(nullptr));
  };
  split ? with_precision(Bf16x2{}) : with_precision(BFloat16{});
}

}  // namespace gdn::cuda::portable
