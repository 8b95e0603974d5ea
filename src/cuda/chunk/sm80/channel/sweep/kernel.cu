// The sweep of chunks.cuh with mma.sync, and the calls that suit it. All eight warps do the same,
// and meet at two barriers for each chunk.
#define GDN_RECOMPUTE_LANE

#include <algorithm>

#include "cuda/chunk/sm80/channel/sweep/chunks.cuh"
#include "cuda/chunk/sm80/channel/sweep/options.cuh"
#include "cuda/chunk/sm80/channel/sweep/rows.cuh"
#include "cuda/chunk/sm80/forward.hpp"
#include "cuda/primitives/forget.cuh"

namespace gdn::cuda::portable {
namespace sweep {
namespace {

// Each sibling rounds the sums of dQ and dK once more. This many add about 0.003 to their error.
constexpr int kMostSiblings = 16;

constexpr int kListedJobs = 16;

struct WarpProducts {
  template <class... Registers>
  __device__ __forceinline__ static void begin(Registers&... /*registers*/) {}
  template <class... Registers>
  __device__ __forceinline__ static void end(Registers&... /*registers*/) {}

  // The sum starts at the fragment `first` of the product's columns.
  template <bool kTransposed, int N, int kSteps, class Matrix>
  __device__ __forceinline__ static void add(Frag16 (&sum)[N], Operand16 (&a)[kSteps],
                                             const Matrix& b, int first = 0) {
#pragma unroll
    for (int i = 0; i < kSteps * N; ++i) {
      const int step = i / N, n = first + i % N;
      multiply_add(sum[i % N], a[step],
                   kTransposed ? b.right_transposed(n, step) : b.right(step, n));
    }
  }
};

struct Shared {
  Stage stages[2];
  BothScores scores;
  // Each thread's part of the state before each chunk but the last.
  uint4 parked[kChunks - 1][kHeadFrags][kThreads];
  TokenFactors factors[2];  // jobs use them in turn
  TokenNorms norms;
  RadialParts::Shares radial;
  // A thread keeps these for the token of its own number.
  float d_beta[kSegment];
  uint32_t raw_beta[kSegment];
  Job jobs[kListedJobs];
  int job_count;
  int listed;  // jobs so far, with those that do not exist
};
static_assert(sizeof(Shared) <= 163 * 1024, "it must fit an A100");

class Block {
  struct Inputs {
    KeyRows::Bits q, k;
    GateRows::Bits g;
  };

 public:
  __device__ __forceinline__ explicit Block(const Params& params)
      : params_(params), p_(params.backward.problem.forward), shared_(shared_storage<Shared>()) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int first = 0; params_.task_of(first) < params_.tasks; first = shared_.listed) {
      __syncthreads();
      if (warp_ == 0) list_jobs(first);
      __syncthreads();
      if (shared_.job_count > 0) fetch_residuals<1>(next_stage(), params_, shared_.jobs[0], warp_);
#pragma unroll 1
      for (job_ = 0; job_ < shared_.job_count; ++job_) run_job();
    }
  }

 private:
  __device__ __forceinline__ const Job& job() const { return shared_.jobs[job_]; }
  __device__ __forceinline__ TokenFactors& factors() const { return shared_.factors[job_ % 2]; }
  __device__ __forceinline__ const Stage& stage() const { return shared_.stages[stage_]; }
  __device__ __forceinline__ Stage& next_stage() const { return shared_.stages[1 - stage_]; }

  // Lists the jobs from `first` on, less those that do not exist.
  __device__ __forceinline__ void list_jobs(int first) const {
    const Span span = lane_id() < kListedJobs ? params_.span_of_job(first + lane_id()) : Span{};
    const unsigned existing = __ballot_sync(kAllLanes, span.length > 0);
    if (lane_id() == 0) shared_.job_count = __popc(existing);
    if (lane_id() == 0) shared_.listed = first + kListedJobs;
    if (span.length > 0)
      shared_.jobs[__popc(existing & ((1U << lane_id()) - 1))].set(params_, first + lane_id(),
                                                                   span);
  }

  // Waits for next_stage(). Every warp has then finished with the other one.
  __device__ __forceinline__ void turn_stages() {
    commit_copies();
    wait_for_copies<0>();
    __syncthreads();
    stage_ = 1 - stage_;
  }

  __device__ __forceinline__ int first_token() const { return chunk_ * kTokens + own_run() * kRun; }
  __device__ __forceinline__ int tokens_in_run() const {
    return first_channel() < p_.key_dim ? job().span.length - first_token() : 0;
  }

  template <class Rows>
  __device__ __forceinline__ Rows rows(int tensor) const {
    return {params_, job(), tensor, first_token(), tokens_in_run()};
  }

  __device__ __forceinline__ void run_job() {
    const int side = threadIdx.x / kSegment, token = threadIdx.x % kSegment;
    const SavedRows saved(params_.backward.d_states, job().state, last_use());
    chunk_ = 0;
    Inputs inputs{
        {}, rows<KeyRows>(kKeys).load(early_use()), rows<GateRows>(kGates).load(early_use())};
    const RawGates raw_beta = GateReader(p_, job().span, job().head).load(p_, token);
    shared_.norms[side][token] = factors().set(read_anew(params_), job(), side, token, raw_beta);
    if (side == kKeys) shared_.raw_beta[token] = raw_beta.beta;
    const RunGates gates(params_, job(), first_channel(), 1);
    turn_stages();
    fetch_chunk<1>(next_stage(), params_, job(), job().last_chunk(), warp_);

    const SavedRows saved_gradient(params_.backward.d_states, job().d_state, last_use());
    StateSums carried;
    saved.widen(carried);
#pragma unroll 1
    while (chunk_ < job().last_chunk()) advance(carried, inputs, gates);
    sweep_.round(sweep_.state, carried);
    saved_gradient.widen(carried);
    sweep_.round(sweep_.d_state, carried);
#pragma unroll 1
    for (;; --chunk_) {
      store_gradients(gates);
      if (chunk_ == 0) break;
      sweep_.retreat(stage().chunk);
#pragma unroll
      for (int n = 0; n < kHeadFrags; ++n) {
        const uint4 words = shared_.parked[chunk_ - 1][n][threadIdx.x];
        sweep_.state[n] = {{{words.x, words.y, words.z, words.w}}};
      }
    }

    if (side == kKeys) {
      store_beta_gradient(params_.backward.problem, job().span, job().head, token,
                          {0, shared_.raw_beta[token], token < job().span.length},
                          shared_.d_beta[token]);
    }
  }

  // Parks S, and takes it through a chunk. `inputs` moves on to the next one.
  __device__ __forceinline__ void advance(StateSums& carried, Inputs& inputs,
                                          const RunGates& gates) {
    Columns columns;
    take_keys(columns, inputs, gates);
    const int chunk = chunk_++;
    inputs.k = rows<KeyRows>(kKeys).load(early_use());
    inputs.g = rows<GateRows>(kGates).load(early_use());
    sweep_.round(sweep_.state, carried);
#pragma unroll
    for (int n = 0; n < kHeadFrags; ++n) {
      const auto& [words] = sweep_.state[n].plane;
      shared_.parked[chunk][n][threadIdx.x] = {words[0], words[1], words[2], words[3]};
    }
    sweep_.advance(carried, columns, stage().residuals[chunk]);
  }

  // Those of one chunk, on the way back.
  __device__ __forceinline__ void store_gradients(const RunGates& gates) {
    sweep_.begin();
    turn_stages();
    const ChunkValues& values = stage().chunk;
    const Inputs inputs{rows<KeyRows>(kQueries).load(last_use()),
                        rows<KeyRows>(kKeys).load(last_use()),
                        rows<GateRows>(kGates).load(last_use())};
    sweep_.store_scores(shared_.scores, sweep_.form_scores(values, warp_), warp_);
    sweep_.multiply_states(values, [&] { fetch_ahead(); });

    Columns columns;
    take_keys(columns, inputs, gates);
    KeyRows::widen(inputs.q, p_.q.dtype, columns[0].q, columns[1].q);
    factors().apply(columns[0].q, columns[1].q, kQueries, chunk_);
    Gradients d;
    sweep_.form_gradients(d, columns, shared_.scores,
                          [](int level) { level == 1 ? __syncthreads() : __syncwarp(); });
    if (warp_ == chunk_) shared_.d_beta[threadIdx.x] = shared_.scores.d_beta(lane_id());

    if (gates.are_raw()) {
      Runs raw;
      rows<GateRows>(kGates).read(raw, last_use());
      gates.undo_activation(d, raw, tokens_in_run(), job());
    }
    if (params_.views[kGradient + kGates].present())
      rows<GateRows>(kGradient + kGates).store(d[0].g, d[1].g, last_use());
    store_key_gradients(d, columns);
  }

  __device__ __forceinline__ void fetch_ahead() const {
    if (chunk_ > 0) {
      fetch_chunk<1>(next_stage(), params_, job(), chunk_ - 1, warp_);
      prefetch_queries(params_, job(), chunk_ - 1);
    } else if (job_ + 1 < shared_.job_count) {
      const Job& next = shared_.jobs[job_ + 1];
      fetch_residuals<1>(next_stage(), params_, next, warp_);
      prefetch_states(params_, next);
      prefetch_queries(params_, next, next.last_chunk());
    }
  }

  // Sets the columns' k and a.
  __device__ __forceinline__ void take_keys(Columns& columns, const Inputs& inputs,
                                            const RunGates& gates) const {
    KeyRows::widen(inputs.k, p_.k.dtype, columns[0].k, columns[1].k);
    factors().apply(columns[0].k, columns[1].k, kKeys, chunk_);
    GateRows::widen(inputs.g, params_.views[kGates].dtype, columns[0].a, columns[1].a);
    gates.to_decays(columns, tokens_in_run());
  }

  __device__ __forceinline__ void store_key_gradients(Gradients& d, const Columns& columns) const {
    KeyRows::Bits given[kSides] = {};
    RadialParts radial;
    if (p_.normalize_qk) {
#pragma unroll
      for (int side = 0; side < kSides; ++side) given[side] = rows<KeyRows>(side).load(last_use());
      radial = {d, columns, shared_.radial, shared_.norms, chunk_, [] { __syncthreads(); }};
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side) {
      Run &first = side_of(d[0], side), &second = side_of(d[1], side);
      factors().apply(first, second, side, chunk_);
      Runs other;
      if (p_.normalize_qk) {
        KeyRows::widen(given[side], p_.q.dtype, other[0], other[1]);
        radial.remove(first, second, other, side);
      }
      const auto target = rows<KeyRows>(kGradient + side);
      if (job().adds) {
        target.read(other, early_use());
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          first.at[i] += other[0].at[i];
          second.at[i] += other[1].at[i];
        }
      }
      target.store(first, second, last_use());
    }
  }

  const Params& params_;
  const RuleProblem& p_;
  Shared& shared_;
  const int warp_ = warp_id();
  int job_ = 0;
  int stage_ = 0;
  int chunk_ = 0;
  Sweep<WarpProducts> sweep_;
};

__global__ void __launch_bounds__(kThreads, 1)
    channel_sweep_kernel(const __grid_constant__ Params params) {
  Block(params).run();
}

}  // namespace

Params::Params(const ChannelBackwardParams& given)
    : backward(given),
      views{given.problem.forward.k, given.problem.forward.q, given.inputs.gates.raw,
            given.problem.d_k,       given.problem.d_q,       given.d_gates},
      tasks(segment_capacity(given.problem.forward) * given.problem.forward.key_heads),
      siblings(given.problem.forward.value_heads / given.problem.forward.key_heads) {
  std::ranges::transform(views, row_bytes, [](const View<4>& view) {
    return static_cast<int>(view.stride[1] * size_of(view.dtype));
  });
}

}  // namespace sweep

bool suits_sweep(const ChannelBackwardProblem& problem, int aligned_channels) {
  const BackwardProblem& b = problem.backward;
  const RuleProblem& p = b.forward;
  const View<4> views[] = {p.k, p.q, problem.gates.raw, b.d_k, b.d_q, problem.gradients.d_raw};
  // A row's stride in bytes must fit an int.
  const auto suits = [&](const View<4>& view) {
    return !view.present() ||
           (has_aligned_rows(view, std::min(aligned_channels * size_of(view.dtype), 16)) &&
            std::abs(view.stride[1]) <= int64_t{1} << 28);
  };
  return operand_dtype(p) != DType::kFloat32 &&
         std::max(p.key_dim, p.value_dim) <= sweep::kHeadSize &&
         p.key_dim % aligned_channels == 0 && p.value_heads <= sweep::kMostSiblings * p.key_heads &&
         std::ranges::all_of(views, suits);
}

bool can_sweep(int device) { return shared_memory_limit(device) >= sizeof(sweep::Shared); }

void start_sweep(const ChannelBackwardParams& backward, const Launch& launch) {
  const sweep::Params params(backward);
  const int blocks = std::min(params.tasks, multiprocessors(launch.device));
  start<sweep::channel_sweep_kernel>({blocks, sweep::kThreads, sizeof(sweep::Shared)}, launch,
                                     params);
}

}  // namespace gdn::cuda::portable
