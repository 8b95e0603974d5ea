// The four single warps of Hopper's sweep; see kernel.cu.
#pragma once

#include "cuda/chunk/sm90/channel_gradients/pipeline.cuh"

namespace gdn::cuda::hopper::channel_sweep {

// The scheduler's whole work.
__device__ __forceinline__ void post_jobs(const Params& params, Shared& shared) {
  const RuleProblem& p = params.backward.problem.forward;
  uint32_t count = 0;
  const auto claim = [&]() -> PostedJob& {
    PostedJob& posted = shared.jobs[count % 2];
    posted.free.wait(count++ / 2 % 2 ^ 1);
    return posted;
  };
#pragma unroll 1
  for (int first = 0; params.task_of(first) < params.tasks; first += kWarpSize) {
    const Span mine = params.span_of_job(first + lane_id());
#pragma unroll 1
    for (unsigned left = __ballot_sync(kAllLanes, mine.length > 0); left != 0; left &= left - 1) {
      PostedJob& posted = claim();
      if (lane_id() == __ffs(left) - 1) posted.job.set(params, first + lane_id(), mine);
      __syncwarp();
      const GateReader betas(p, posted.job.span, posted.job.head);
#pragma unroll 1
      for (int token = lane_id(); token < kSegment; token += kWarpSize) {
        const RawGates raw = betas.load(p, token);
#pragma unroll
        for (int side = 0; side < kSides; ++side)
          posted.norms[side][token] = posted.factors.set(params, posted.job, side, token, raw);
      }
      posted.ready.arrive();
    }
  }
  PostedJob& end = claim();
  if (lane_id() == 0) end.job.span = {};
  end.ready.arrive();
}

class StageCopier {
 public:
  __device__ __forceinline__ StageCopier(const Params& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run_job(const Job& job) {
    if (job.last_chunk() > 0)
      fill([&](Stage& stage) { fetch_residuals<kHeadFrags>(stage, params_, job, 0); });
#pragma unroll 1
    for (int chunk = job.last_chunk(); chunk >= 0; --chunk)
      fill([&](Stage& stage) { fetch_chunk<kHeadFrags>(stage, params_, job, chunk, 0); });
  }

 private:
  template <class Function>
  __device__ __forceinline__ void fill(Function fetch) {
    shared_.stage_empty[count_ % 2].wait(count_ / 2 % 2 ^ 1);
    fetch(shared_.stages[count_ % 2]);
    commit_copies();
    wait_for_copies<0>();
    publish_to_async_units();
    shared_.stage_full[count_++ % 2].arrive();
  }

  const Params& params_;
  Shared& shared_;
  uint32_t count_ = 0;
};

// Calls function(the token's row in the slot, its row in device memory) for a whole chunk.
template <class Function>
__device__ __forceinline__ void for_each_row(const Params& params, const Job& job, Slot& slot,
                                             int tensor, int chunk, int tokens, Function function) {
  const int step = params.row_bytes[tensor];
  char* row = job.rows[tensor] + int64_t{step} * chunk * kTokens;
  char* first = slot.rows[0].bytes + tensor % kGradient * TokenRow::kKeyBytes;
  if (tokens >= kTokens) {
#pragma unroll 1
    for (int run = 0; run < kRuns; ++run, first += place_of(kRun) * sizeof(TokenRow)) {
#pragma unroll
      for (int i = 0; i < kRun; ++i, row += step)
        function(first + place_of(i) * sizeof(TokenRow), row);
    }
  } else {
#pragma unroll 1
    for (int i = 0; i < tokens; ++i, row += step)
      function(first + place_of(i) * sizeof(TokenRow), row);
  }
}

static __device__ const uint4 kZeros[sizeof(SavedState) / kHeadFrags / sizeof(uint4)] = {};

// Run by one thread. It asks for the slots in the order in which they become free, and fills what a
// short chunk or a small head leaves of them with zeros.
class Loader {
 public:
  __device__ __forceinline__ Loader(const Params& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run_job(const Job& job) {
    // Ages, a digit each from the right: three on the way forward, and then three on the way back.
    constexpr uint32_t kAges = 0x320213;
    const int last = job.last_chunk();
#pragma unroll 1
    for (int turn = 0; turn < 6; ++turn) {
      if (turn == 2) load_state(job);
      const int age = kAges >> 4 * turn & 0xf;
      const bool is_back = turn >= 3;
      if (age <= last)
        load_rows(job, is_back ? slot_on_way_back(age) : age, last - age, is_back || age == 1);
    }
  }

 private:
  __device__ __forceinline__ void load_state(const Job& job) {
    constexpr int kRowBytes = sizeof(kZeros);
    const SegmentMatrices& layout = params_.backward.d_states;
    const int given = layout.columns * kFragmentBytes;
    Barrier& full = shared_.full[kFirstState];
    empty_.wait(shared_.empty, kFirstState);
    full.arrive_expecting(sizeof(SavedState));
#pragma unroll 1
    for (int n = 0; n < kHeadFrags; ++n) {
      char* row = reinterpret_cast<char*>(shared_.first_state[n]);
      const int bytes = n < layout.rows ? given : 0;
      if (bytes > 0) load_bytes(row, job.state + n * given, bytes, full, kEvictFirst);
      if (bytes < kRowBytes) load_bytes(row + bytes, kZeros, kRowBytes - bytes, full);
    }
    prefetch_bytes(job.d_state, layout.rows * given);
  }

  // Rows that the way back will use have q too, and are not read again.
  __device__ __forceinline__ void load_rows(const Job& job, int index, int chunk, bool is_final) {
    Slot& slot = shared_.slots[index];
    Barrier& full = shared_.full[index];
    const int tokens = job.span.length - chunk * kTokens;
    const int key_dim = params_.backward.problem.forward.key_dim;
    const uint64_t policy = is_final ? kEvictFirst : kEvictNormally;
    empty_.wait(shared_.empty, index);
#pragma unroll 1
    for (int tensor = 0; tensor < kGradient; tensor += is_final ? 1 : kGates) {
      const int size = size_of(params_.views[tensor].dtype);
      full.expect(kTokens * kHeadSize * size);
      for_each_row(params_, job, slot, tensor, chunk, tokens, [&](char* mine, const char* row) {
        load_bytes(mine, row, key_dim * size, full, policy);
      });
#pragma unroll 1
      for (int token = key_dim < kHeadSize ? 0 : tokens; token < kTokens; ++token) {
        const int filled = token < tokens ? key_dim * size : 0;
        load_bytes(slot.rows[place_of(token)].bytes + tensor * TokenRow::kKeyBytes + filled, kZeros,
                   kHeadSize * size - filled, full);
      }
    }
    full.arrive();
  }

  const Params& params_;
  Shared& shared_;
  Phases empty_{true};
};

// A lane stores each token's dbeta, and one thread the rest.
class Storer {
 public:
  __device__ __forceinline__ Storer(const Params& params, Shared& shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run_job(const Job& job) {
    const BackwardProblem& b = params_.backward.problem;
    const int last = job.last_chunk();
    if (job.adds) wait_until_stores_are_done();
#pragma unroll 1
    for (int chunk = last; chunk >= 0; --chunk) {
      const int age = last - chunk, slot = slot_on_way_back(age);
      const int token = chunk * kTokens + lane_id();
      const RawGates raw = GateReader(b.forward, job.span, job.head).load(b.forward, token);
      written_.wait(shared_.written, slot);
      if (is_elected()) {
        if (chunk > 0 || last == 0) shared_.empty[slot_of_next_state(chunk, age)].arrive();
        store_rows(job, shared_.slots[slot], chunk);
      }
      portable::store_beta_gradient(b, job.span, job.head, token, raw,
                                    shared_.slots[slot].rows[lane_id()].d_beta);
      wait_until_stores_have_read();
      __syncwarp();
      if (is_elected()) shared_.empty[slot].arrive();
    }
  }

 private:
  __device__ __forceinline__ void store_rows(const Job& job, Slot& slot, int chunk) const {
    const int tokens = job.span.length - chunk * kTokens;
#pragma unroll 1
    for (int tensor = kGradient; tensor < kTensors; ++tensor) {
      const View<4>& view = params_.views[tensor];
      if (!view.present()) continue;
      const int bytes = params_.backward.problem.forward.key_dim * size_of(view.dtype);
      const auto each = [&](auto function) {
        for_each_row(params_, job, slot, tensor, chunk, tokens, function);
      };
      if (job.adds && tensor != kGradient + kGates) {
        each([&](char* mine, char* row) {
          add_bytes(row, mine, bytes, view.dtype == DType::kFloat16);
        });
      } else {
        each([&](char* mine, char* row) { store_bytes(row, mine, bytes, kEvictFirst); });
      }
    }
  }

  const Params& params_;
  Shared& shared_;
  Phases written_{false};
};

}  // namespace gdn::cuda::hopper::channel_sweep
