// Places the cuts, and finds each block's window. Block b here plans for block b of the main kernel.
//
// A token multiplies the state by exp(g) (I - beta k k^T), whose norm is at most
// exp(g) max(1, |1 - beta |k|^2|). Once the product of these over a window is below 2^-24, what came
// before the window is below float32 rounding. The gates propose a window and the keys confirm it.
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/hopper/params.hpp"

namespace gdn::cuda::hopper {
namespace {

constexpr int kWarps = 16;
constexpr int kThreads = kWarps * kWarpSize;
constexpr float kNegligible = -24.0F;  // base 2
constexpr float kProposed = -24.5F;    // leaves room for rounded unit keys with beta near 2

struct Shared {
  Line::Point points[kMaxBlocks + 1];
  float partial[kWarpSize];
};

__device__ __forceinline__ float warp_sum(float value) {
  return __shfl_sync(kAllLanes, warp_running_sum(value), kWarpSize - 1);
}

// The history of one unit before a cut, as the whole block sees it.
class History {
 public:
  __device__ __forceinline__ History(const PlanParams& params, Shared& shared, Cut cut, int member)
      : params_(params),
        p_(params.problem),
        shared_(shared),
        cut_(cut.chunk),
        span_(span_of(p_, cut.chain / params.teams.chains_in_sequence)),
        unit_(params.teams.unit(p_, cut.chain % params.teams.chains_in_sequence, member)),
        gates_(p_, unit_.head) {}

  // The number of chunks, at most `reach`, behind which the state is negligible; or 0.
  __device__ __forceinline__ int memory(int reach) const {
    float decay = 0;
    for (int seen = 0; seen < reach; seen += kWarpSize) {
      const float total = decay + warp_running_sum(chunk_decays(seen, reach));
      if (const unsigned enough = __ballot_sync(kAllLanes, total <= kProposed); enough != 0) {
        const int chunks = seen + __ffs(static_cast<int>(enough));
        const float bound = __shfl_sync(kAllLanes, total, chunks - seen - 1) + growth(chunks);
        return bound <= kNegligible ? chunks : 0;
      }
      decay = __shfl_sync(kAllLanes, total, kWarpSize - 1);
      // Giving up is always exact. Do so when twice this rate of decay would not be enough.
      if (!(2 * decay * reach <= kProposed * (seen + kWarpSize))) break;
    }
    return 0;
  }

 private:
  // In lane i, log2 of the decay over the chunk `seen` + i + 1 places before the cut.
  __device__ __forceinline__ float chunk_decays(int seen, int reach) const {
    constexpr int kEach = kWarpSize / kWarps;
    const int first = warp_id() * kEach;
    RawGates raw[kEach][2];
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (seen + first + i >= reach) continue;
      const int token = (cut_ - 1 - seen - first - i) * kChunk + lane_id();
      raw[i][0] = gates_.load(span_, token);
      raw[i][1] = gates_.load(span_, token + kWarpSize);
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      const float sum =
          warp_sum(gates_.activate(raw[i][0]).log2_decay + gates_.activate(raw[i][1]).log2_decay);
      if (lane_id() == 0) shared_.partial[first + i] = sum;
    }
    __syncthreads();
    return shared_.partial[lane_id()];
  }

  // This thread's 16 of the 128 columns of a key, as two pieces of 16 bytes.
  struct KeyPart {
    uint4 piece[2];
  };
  static constexpr int kThreadsInKey = kThreads / kChunk;

  __device__ __forceinline__ KeyPart load_key_part(int token) const {
    KeyPart part{};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int column = (i * kThreadsInKey + threadIdx.x % kThreadsInKey) * 8;
      const auto* key = static_cast<const uint16_t*>(p_.k.data) +
                        p_.k.offset(span_.batch, span_.begin + token, unit_.key_head, column);
      if (params_.aligned_inputs && column + 8 <= p_.key_dim) {
        part.piece[i] = *reinterpret_cast<const uint4*>(key);
      } else if (column < p_.key_dim) {
        part.piece[i] = gather_piece(key, p_.k.stride[3], p_.key_dim - column);
      }
    }
    return part;
  }

  __device__ __forceinline__ float squared_length(const KeyPart& part) const {
    float sum = 0;
#pragma unroll
    for (const uint4& piece : part.piece) {
#pragma unroll
      for (const uint32_t word : {piece.x, piece.y, piece.z, piece.w}) {
        const float2 pair =
            p_.k.dtype == DType::kFloat16 ? unpack<__half>(word) : unpack<__nv_bfloat16>(word);
        sum += pair.x * pair.x + pair.y * pair.y;
      }
    }
#pragma unroll
    for (int other = 1; other < kThreadsInKey; other *= 2) sum += __shfl_xor_sync(kAllLanes, sum, other);
    return sum;
  }

  // log2 of the product of max(1, |1 - beta |k|^2|) over the last `chunks` before the cut.
  __device__ __forceinline__ float growth(int chunks) const {
    constexpr int kAtOnce = 7;
    float sum = 0;
    for (int first = cut_ - chunks; first < cut_; first += kAtOnce) {
      RawGates raw[kAtOnce];
      KeyPart keys[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= cut_) continue;
        const int token = (first + i) * kChunk + threadIdx.x / kThreadsInKey;
        raw[i] = gates_.load(span_, token);
        if (!p_.normalize_qk) keys[i] = load_key_part(token);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float square = p_.normalize_qk ? 1.0F : squared_length(keys[i]);
        const float stretch = fabsf(1.0F - gates_.activate(raw[i]).beta * square);
        if (!(stretch <= 1.0F)) sum += __log2f(stretch);
      }
    }
    sum = warp_sum(sum) / kThreadsInKey;
    __syncthreads();
    if (lane_id() == 0) shared_.partial[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    return warp_sum(lane_id() < kWarps ? shared_.partial[lane_id()] : 0.0F);
  }

  const PlanParams& params_;
  const ForwardProblem& p_;
  Shared& shared_;
  int cut_;
  Span span_;
  Unit unit_;
  GateReader gates_;
};

__device__ __forceinline__ Window find_window(const PlanParams& params, Shared& shared, Cut previous,
                                              Cut cut, int member) {
  const int stretch = cut.chunk - (previous.chain == cut.chain ? previous.chunk : 0);
  const int reach = min(max(stretch, kLongestReplay), cut.chunk);
  const int memory = History(params, shared, cut, member).memory(reach);
  if (memory == 0 && reach < cut.chunk) return {Window::kLinked, cut.chunk - stretch};
  const int chunks = memory == 0 ? cut.chunk : memory;
  return {chunks <= kLongestReplay ? Window::kReplayed : Window::kSummarised, cut.chunk - chunks};
}

__global__ void __launch_bounds__(kThreads, 1) plan_kernel(const __grid_constant__ PlanParams params) {
  cudaTriggerProgrammaticLaunchCompletion();
  Shared& shared = shared_storage<Shared>();
  const Teams& teams = params.teams;
  const Line line(params.problem, teams);
  const int parts = max(min(teams.count, line.length() / kShortestStretch), 1);
  const int index = threadIdx.x;
  if (index <= teams.count) shared.points[index] = line.after(index, parts);
  __syncthreads();
  const bool split = __syncthreads_or(
      index < teams.count &&
      splitting_pays(line.length() / parts,
                     shared.points[index + 1].end_offset - shared.points[index].end_offset));
  const auto cut_of = [&](int team) {
    return split ? shared.points[team].inside : shared.points[team].at_end;
  };

  const int team = blockIdx.x / teams.size;
  const Cut cut = cut_of(team);
  Window window{Window::kReplayed, 0};
  if (cut.chunk > 0) window = find_window(params, shared, cut_of(team - 1), cut, blockIdx.x % teams.size);
  if (index == 0) params.workspace->windows[blockIdx.x] = window;
  if (blockIdx.x == 0 && index <= teams.count) params.workspace->cuts[index] = cut_of(index);
}

}  // namespace

void start_plan(const PlanParams& params, const Launch& launch) {
  start<plan_kernel>({params.teams.blocks(), kThreads, sizeof(Shared)}, launch, params);
}

}  // namespace gdn::cuda::hopper
