// The eight warps that run the sweep; see kernel.cu. Lane 4 g + t has the channels g and g + 8 of
// its warp's 16, which is how ldmatrix deals them.
#pragma once

#include "cuda/chunk/sm80/channel/sweep/chunks.cuh"
#include "cuda/chunk/sm90/channel_gradients/pipeline.cuh"
#include "cuda/chunk/sm90/channel_gradients/products.cuh"

namespace gdn::cuda::hopper::channel_sweep {

// A warp's channels of one tensor in a slot.
class SlotRows {
 public:
  __device__ __forceinline__ SlotRows(Slot& slot, int tensor, DType dtype, int warp)
      : first_(slot.rows[0].bytes + tensor * TokenRow::kKeyBytes),
        is_wide_(tensor == kGates && dtype == DType::kFloat32),
        is_float16_(dtype == DType::kFloat16),
        warp_(warp) {}

  __device__ __forceinline__ void read(Run& first, Run& second) const {
    if (is_wide_)
      return for_each_float(first, second, [](float& mine, float& stored) { mine = stored; });
    Operand16 bits[kTokenFrags];
#pragma unroll
    for (int s = 0; s < kTokenFrags; ++s) load_matrices<true>(bits[s].plane[0], address(s));
    const auto widen_as = [&]<class Element>(Element) {
      for_each_pair(first, second, bits, [](float* pair, uint32_t& word) {
        const float2 both = unpack<Element>(word);
        pair[0] = both.x;
        pair[1] = both.y;
      });
    };
    is_float16_ ? widen_as(__half{}) : widen_as(__nv_bfloat16{});
  }

  __device__ __forceinline__ void write(Run& first, Run& second) const {
    if (is_wide_)
      return for_each_float(first, second, [](float& mine, float& stored) { stored = mine; });
    Operand16 bits[kTokenFrags];
    const auto round_as = [&]<class Element>(Element) {
      for_each_pair(first, second, bits,
                    [](float* pair, uint32_t& word) { word = pack<Element>(pair[0], pair[1]); });
    };
    is_float16_ ? round_as(__half{}) : round_as(__nv_bfloat16{});
#pragma unroll
    for (int s = 0; s < kTokenFrags; ++s) store_matrices<true>(address(s), bits[s].plane[0]);
  }

 private:
  __device__ __forceinline__ uint32_t address(int frag) const {
    const LanePlace place = quarters_across();
    return shared_address(first_) + (frag * kFragSide + place.row) * sizeof(TokenRow) +
           2 * (warp_ * kFragSide + place.column);
  }

  template <class Function>
  __device__ __forceinline__ static void for_each_pair(Run& first, Run& second,
                                                       Operand16 (&bits)[kTokenFrags],
                                                       Function function) {
#pragma unroll
    for (int i = 0; i < kRun; ++i)
      function((i % 2 == 0 ? first : second).at + i / 2 * 2, bits[i / 4].plane[0][i % 4]);
  }

  template <class Function>
  __device__ __forceinline__ void for_each_float(Run& first, Run& second, Function function) const {
    constexpr int kStride = sizeof(TokenRow) / sizeof(float);
    float* mine =
        reinterpret_cast<float*>(first_) + column_of(0) * kStride + warp_ * kFragSide + row_of(0);
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      function(first.at[i], mine[place_of(i) * kStride]);
      function(second.at[i], mine[place_of(i) * kStride + 8]);
    }
  }

  char* first_;
  bool is_wide_;
  bool is_float16_;
  int warp_;
};

class Worker {
 public:
  __device__ __forceinline__ Worker(const Params& params, Shared& shared, int warp)
      : params_(params), p_(params.backward.problem.forward), shared_(shared), warp_(warp) {}

  __device__ __forceinline__ void run_job(const PostedJob& posted) {
    const Job& job = posted.job;
    const RunGates gates(params_, job, warp_ * kFragSide + row_of(0), 8);
    StateOperand d_state;
    load_transposed_gradient(d_state, job);
    full_.wait(shared_.full, kFirstState);
    take_state(kFirstState);
    const int last = job.last_chunk();
    if (last > 0) advance(posted, gates, last);
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) {
      const auto& [words] = to_right(d_state[n]).plane;
      sweep_.d_state[n] = {{{words[0], words[2], words[1], words[3]}}};
    }
#pragma unroll 1
    for (int age = 0;; ++age) {
      take_chunk(posted, gates, last - age, age);
      if (age == last) break;
      take_state(slot_of_next_state(last - age, age));
      hand_over(age);
      sweep_.retreat(shared_.stages[stages_ % 2].chunk);
      release_stage();
    }
    hand_over(last);
    release_stage();
  }

 private:
  __device__ __forceinline__ static void meet() { barrier_sync(1, kThreads); }

  __device__ __forceinline__ const Stage& await_stage() const {
    shared_.stage_full[stages_ % 2].wait(stages_ / 2 % 2);
    return shared_.stages[stages_ % 2];
  }
  __device__ __forceinline__ void release_stage() { shared_.stage_empty[stages_++ % 2].arrive(); }

  __device__ __forceinline__ SlotRows rows(int slot, int tensor) const {
    return {shared_.slots[slot], tensor, params_.views[tensor == kGates ? kGates : 0].dtype, warp_};
  }

  __device__ __forceinline__ static int tokens_in_run(const Job& job, int chunk) {
    return job.span.length - chunk * kTokens - own_run() * kRun;
  }

  // Starts loading the warp's fragments of dS'^T, for which no slot is left.
  __device__ __forceinline__ void load_transposed_gradient(StateOperand& frags,
                                                           const Job& job) const {
    const SegmentMatrices& layout = params_.backward.d_states;
    const int rows = warp_ < layout.columns ? layout.rows : 0;
    const char* mine = job.d_state + warp_ * kFragmentBytes + lane_id() * 4;
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n, mine += layout.columns * kFragmentBytes) {
      frags[n] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i)
        portable::load_if<1>(frags[n].plane[0] + i, mine + i * kFragmentBytes / 4, n < rows,
                             kEvictFirst);
    }
  }

  // Where this lane points ldmatrix or stmatrix, for a fragment of the warp's rows of a state.
  __device__ __forceinline__ uint32_t state_address(int slot, int frag) const {
    return shared_address(shared_.state_in(slot) + frag * kHeadFrags + warp_) +
           portable::StoredFrag<BFloat16>::byte_of(quarters_across());
  }

  __device__ __forceinline__ void take_state(int slot) {
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n)
      load_matrices<true>(sweep_.state[n].plane[0], state_address(slot, n));
  }

  // Sets the columns' k and a.
  __device__ __forceinline__ void take_keys(Columns& columns, const PostedJob& posted,
                                            const RunGates& gates, int slot, int chunk) const {
    rows(slot, kKeys).read(columns[0].k, columns[1].k);
    rows(slot, kGates).read(columns[0].a, columns[1].a);
    posted.factors.apply(columns[0].k, columns[1].k, kKeys, chunk);
    gates.to_decays(columns, tokens_in_run(posted.job, chunk));
  }

  // The way forward, from the state before the first chunk to that before the last.
  __device__ __forceinline__ void advance(const PostedJob& posted, const RunGates& gates,
                                          int last) {
    StateSums carried;
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) carried[n] = to_frag(sweep_.state[n]);
    const Stage& stage = await_stage();
#pragma unroll 1
    for (int age = last;; --age) {
      full_.wait(shared_.full, age);
      Columns columns;
      take_keys(columns, posted, gates, age, last - age);
      sweep_.advance(carried, columns, stage.residuals[last - age]);
      sweep_.round(sweep_.state, carried);
      if (age == 1) break;
      meet();
#pragma unroll
      for (int n = 0; n < kHeadFrags; ++n)
        store_matrices<true>(state_address(age, n), sweep_.state[n].plane[0]);
      __syncwarp();
    }
    release_stage();
  }

  // One chunk of the way back.
  __device__ __forceinline__ void take_chunk(const PostedJob& posted, const RunGates& gates,
                                             int chunk, int age) {
    sweep_.begin();
    const ChunkValues& values = await_stage().chunk;
    const Frag16 scores = sweep_.form_scores(values, warp_);
    const int slot = slot_on_way_back(age);
    sweep_.multiply_states(values, [&] {
      shared_.scores_read.wait(parity_ ^ 1);
      sweep_.store_scores(shared_.scores, scores, warp_);
      publish_to_async_units();
      shared_.scores_stored.arrive();
      if (age != 1) full_.wait(shared_.full, slot);
    });

    Columns columns;
    take_keys(columns, posted, gates, slot, chunk);
    rows(slot, kQueries).read(columns[0].q, columns[1].q);
    posted.factors.apply(columns[0].q, columns[1].q, kQueries, chunk);
    Gradients d;
    // The second wait returns at once, but ends a basic block. Without that, ptxas puts off the
    // work before it, and spills a copy of the sums.
    sweep_.form_gradients(d, columns, shared_.scores,
                          [&](int) { shared_.scores_stored.wait(parity_); });
    parity_ ^= 1;
    if (warp_ == 0) shared_.slots[slot].rows[lane_id()].d_beta = shared_.scores.d_beta(lane_id());
    shared_.scores_read.arrive();

    write_gradients(d, columns, posted, gates, slot, chunk);
  }

  __device__ __forceinline__ void hand_over(int age) const {
    publish_to_async_units();
    shared_.written[slot_on_way_back(age)].arrive();
  }

  __device__ __forceinline__ void write_gradients(Gradients& d, const Columns& columns,
                                                  const PostedJob& posted, const RunGates& gates,
                                                  int slot, int chunk) const {
    Runs given;
    if (gates.are_raw()) {
      rows(slot, kGates).read(given[0], given[1]);
      gates.undo_activation(d, given, tokens_in_run(posted.job, chunk), posted.job);
    }
    __syncwarp();
    rows(slot, kGates).write(d[0].g, d[1].g);
    RadialParts radial;
    if (p_.normalize_qk) radial = {d, columns, shared_.radial, posted.norms, chunk, meet};
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      Run &first = side_of(d[0], side), &second = side_of(d[1], side);
      posted.factors.apply(first, second, side, chunk);
      if (p_.normalize_qk) {
        rows(slot, side).read(given[0], given[1]);
        radial.remove(first, second, given, side);
      }
      rows(slot, side).write(first, second);
    }
  }

  const Params& params_;
  const RuleProblem& p_;
  Shared& shared_;
  const int warp_;
  Phases full_{false};
  uint32_t stages_ = 0;  // that it has released
  uint32_t parity_ = 0;  // of the scores' barriers
  Sweep<WarpgroupProducts> sweep_;
};

}  // namespace gdn::cuda::hopper::channel_sweep
