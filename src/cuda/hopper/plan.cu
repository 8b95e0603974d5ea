// Places the cuts, and finds each block's window. Block b here plans for block b of the main kernel.
//
// A token multiplies the state by exp(g) (I - beta k k^T), whose norm is at most
// exp(g) max(1, |1 - beta |k|^2|). Once the product of these over a window is below 2^-24, what came
// before the window is below float32 rounding. The gates propose a window and the keys confirm it.
#include "cuda/common/gates.cuh"
#include "cuda/common/launch.hpp"
#include "cuda/hopper/pipeline.cuh"

namespace gdn::cuda::hopper {
namespace {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunksAtOnce = kThreads / kChunk;
constexpr float kNegligible = -24.0F;  // base 2
constexpr float kProposed = -24.5F;    // leaves room for rounded unit keys with beta near 2

struct Shared {
  Line::Point points[kMaxBlocks + 1];
  float partial[kWarps];
};

__device__ __forceinline__ float warp_sum(float value) {
  return __shfl_sync(kAllLanes, warp_running_sum(value), kWarpSize - 1);
}

// The history of one unit before a cut, as the whole block sees it.
class History {
 public:
  __device__ __forceinline__ History(const ForwardParams& params, Shared& shared, Cut cut, int member)
      : params_(params),
        p_(params.problem),
        shared_(shared),
        cut_(cut.chunk),
        task_(chain_task(params, cut.chain, member)),
        gates_(p_, task_.span, task_.unit.head) {}

  // The number of chunks, at most `reach`, behind which the state is negligible; or 0.
  __device__ __forceinline__ int memory(int reach) const {
    prefetch_keys();
    float decay = 0;
    for (int seen = 0; seen < reach; seen += kChunksAtOnce) {
      const float total = decay + warp_running_sum(chunk_decays(seen, reach));
      if (const unsigned enough = __ballot_sync(kAllLanes, total <= kProposed); enough != 0) {
        const int chunks = seen + __ffs(static_cast<int>(enough));
        const float bound = __shfl_sync(kAllLanes, total, chunks - seen - 1) + growth(chunks);
        return bound <= kNegligible ? chunks : 0;
      }
      decay = __shfl_sync(kAllLanes, total, kWarpSize - 1);
      // Giving up is always exact. Do so when twice this rate of decay would not be enough.
      if (!(2 * decay * reach <= kProposed * (seen + kChunksAtOnce))) break;
    }
    return 0;
  }

 private:
  // In lane i < kChunksAtOnce, log2 of the decay over the chunk `seen` + i + 1 places before the cut.
  __device__ __forceinline__ float chunk_decays(int seen, int reach) const {
    const int back = seen * kChunk + threadIdx.x;
    const RawGates raw = gates_.load(p_, back < reach * kChunk ? cut_ * kChunk - 1 - back : task_.span.length);
    const float sum = warp_sum(gates_.log2_decay(p_, raw));
    __syncthreads();
    if (lane_id() == 0) shared_.partial[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    return lane_id() < kChunksAtOnce ? shared_.partial[2 * lane_id()] + shared_.partial[2 * lane_id() + 1] : 0.0F;
  }

  // The squared lengths of 16 keys from `token` on, as the diagonal of K K^T. Any order of the
  // columns will do, so each lane takes whole pieces of 16 bytes.
  template <class P>
  __device__ __forceinline__ AlongRows<float> squared_lengths(int token) const {
    constexpr int kPieces = kMaxKeyDim / 32;
    const bool whole_pieces = params_.aligned_inputs && p_.key_dim % 8 == 0;
    const auto* first = static_cast<const uint16_t*>(p_.k.data) +
                        p_.k.offset(task_.span.batch, task_.span.begin + token + row_of(0),
                                    task_.unit.key_head, 4 * column_of(0));
    const int columns = p_.key_dim - 4 * column_of(0);
    Block gram{};
    const auto add = [&](const uint32_t(&upper)[4], const uint32_t(&lower)[4]) {
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        const Left<P> keys{{{upper[i], lower[i], upper[i + 1], lower[i + 1]}}};
        multiply_add(gram, keys, transposed(keys));
      }
    };
    if (whole_pieces) {
      uint32_t pieces[kPieces][2][4];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) {
        load_if(pieces[i][0], first + 32 * i, 32 * i < columns);
        load_if(pieces[i][1], first + 32 * i + 8 * p_.k.stride[1], 32 * i < columns);
      }
#pragma unroll
      for (int i = 0; i < kPieces; ++i) add(pieces[i][0], pieces[i][1]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kPieces; ++i, first += 32 * p_.k.stride[3]) {
        const uint4 upper = gather_piece(first, p_.k.stride[3], columns - 32 * i);
        const uint4 lower = gather_piece(first + 8 * p_.k.stride[1], p_.k.stride[3], columns - 32 * i);
        add({upper.x, upper.y, upper.z, upper.w}, {lower.x, lower.y, lower.z, lower.w});
      }
    }
    return diagonal_of(gram);
  }

  // Has the keys of the likeliest window on their way while the gates are being summed.
  __device__ __forceinline__ void prefetch_keys() const {
    const int warp = warp_id();
    const int chunk = cut_ - 1 - warp / 2;
    if (p_.normalize_qk || !params_.aligned_inputs || chunk < 0 || warp / 2 >= 6) return;
    const Coordinates at = Box::of(task_.span, chunk).at(task_.unit.key_head, warp % 2 * kTileSide);
    if (is_elected()) prefetch_box(params_.k, at);
    __syncwarp();
  }

  // log2 of the product of max(1, |1 - beta |k|^2|) over the last `chunks` before the cut.
  __device__ __forceinline__ float growth(int chunks) const {
    float sum = 0;
#pragma unroll 1
    for (int token = (cut_ - chunks) * kChunk + warp_id() * kBlock; token < cut_ * kChunk;
         token += kWarps * kBlock) {
      // Each row is in four lanes; two take its upper token and two its lower.
      const int e = lane_id() & 2;
      const RawGates raw = gates_.load(p_, token + row_of(e));
      float square = 1.0F;
      if (!p_.normalize_qk) {
        const AlongRows<float> squares = p_.k.dtype == DType::kFloat16 ? squared_lengths<Float16>(token)
                                                                       : squared_lengths<BFloat16>(token);
        square = e == 0 ? squares.at[0] : squares.at[1];
      }
      const float stretch = fabsf(1.0F - gates_.beta(p_, raw) * square);
      if (!(stretch <= 1.0F)) sum += __log2f(stretch);
    }
    sum = warp_sum(sum) / 2;
    __syncthreads();
    if (lane_id() == 0) shared_.partial[threadIdx.x / kWarpSize] = sum;
    __syncthreads();
    return warp_sum(lane_id() < kWarps ? shared_.partial[lane_id()] : 0.0F);
  }

  const ForwardParams& params_;
  const ForwardProblem& p_;
  Shared& shared_;
  int cut_;
  Task task_;
  GateReader gates_;
};

__device__ __forceinline__ Window find_window(const ForwardParams& params, Shared& shared, Cut previous,
                                              Cut cut, int member) {
  const int stretch = cut.chunk - (previous.chain == cut.chain ? previous.chunk : 0);
  const int reach = min(max(stretch, kLongestReplay), cut.chunk);
  const int memory = History(params, shared, cut, member).memory(reach);
  if (memory == 0 && reach < cut.chunk) return {Window::kLinked, cut.chunk - stretch};
  const int chunks = memory == 0 ? cut.chunk : memory;
  return {chunks <= kLongestReplay ? Window::kReplayed : Window::kSummarised, cut.chunk - chunks};
}

__global__ void __launch_bounds__(kThreads, 1) plan_kernel(const __grid_constant__ ForwardParams params) {
  cudaTriggerProgrammaticLaunchCompletion();
  if (threadIdx.x == kThreads - 1 && params.aligned_inputs) prefetch_map(params.k);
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
  const auto cut_of = [&](int at) {
    return split ? shared.points[at].inside : shared.points[at].at_end;
  };

  const auto [team, member] = teams.size.divide(blockIdx.x);
  const Cut cut = cut_of(team);
  Window window{Window::kReplayed, 0};
  if (cut.chunk > 0) window = find_window(params, shared, cut_of(team - 1), cut, member);
  if (index == 0) params.workspace->windows[blockIdx.x] = window;
  if (blockIdx.x == 0 && index <= teams.count) params.workspace->cuts[index] = cut_of(index);
}

}  // namespace

void start_plan(const ForwardParams& params, const Launch& launch) {
  start<plan_kernel>({params.teams.blocks(), kThreads, sizeof(Shared)}, launch, params);
}

}  // namespace gdn::cuda::hopper
