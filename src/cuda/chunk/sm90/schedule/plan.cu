// Places the cuts, unless the lengths turn out to suit whole sequences or a mix, and finds each
// block's window. Block b here plans for block b of the scan.
//
// A token multiplies the state by exp(g) (I - beta k k^T), whose norm is at most
// exp(g) max(1, |1 - beta |k|^2|). A window ends where the product of these is below 2^-24. The
// scan then checks that the state before it was no larger than that allows. The reverse pass
// multiplies by the transposes.
#include "cuda/chunk/sm90/schedule/mix.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::hopper {
namespace {

constexpr int kWarps = kThreads / kWarpSize;
constexpr int kChunksAtOnce = kThreads / kChunk;
constexpr int kLongestReplay = 8;    // a longer window is cheaper to summarise
constexpr float kWindowCost = 4.0F;  // reaching the state at a cut, in chunks
constexpr float kTaper =
    0.15F;  // a stretch is twice this shorter than the one before, for its extra folds
constexpr float kNegligible = -24.0F;  // base 2

struct Shared {
  alignas(1024) StateImage initial_state;
  Barrier loaded;

  Line<kThreads> line;
  Line<kThreads>::Point points[kMaxBlocks + 1];
  float partial[kWarps];
  MixPlanner planner;
};

// The history of one unit before a cut, as the whole block sees it.
class History {
 public:
  __device__ __forceinline__ History(const ScanParams& params, Shared& shared, Cut cut, int member)
      : params_(params),
        p_(params.problem),
        shared_(shared),
        cut_(cut.chunk),
        task_(chain_task(params, cut.chain, member)),
        gates_(p_, task_.span, task_.unit.head) {}

  // Whether the keys just before the cut all have length one, and so probably the others too.
  // Reading them all would take longer than the rest of the plan.
  __device__ __forceinline__ bool seems_normalised() const {
    constexpr int kLanes = kMaxKeyDim / 8;  // for one key
    if (p_.normalize_qk || !params_.aligned_inputs || p_.key_dim % 8 != 0) return false;
    const int column = threadIdx.x % kLanes * 8;
    const int token = min(task_.place_of(cut_ - 1, params_.reversed) * kChunk +
                              static_cast<int>(threadIdx.x) / kLanes,
                          task_.span.length - 1);
    uint32_t pairs[4] = {};
    load_if(pairs, key_at(token, column), column < p_.key_dim);
    float square = 0;
#pragma unroll
    for (const uint32_t bits : pairs) {
      const float2 pair =
          p_.k.dtype == DType::kFloat16 ? unpack<__half>(bits) : unpack<__nv_bfloat16>(bits);
      square += pair.x * pair.x + pair.y * pair.y;
    }
#pragma unroll
    for (int apart = 1; apart < kLanes; apart *= 2)
      square += __shfl_xor_sync(kAllLanes, square, apart);
    return __syncthreads_and(fabsf(square - 1.0F) <= kUnitKeyError) != 0;
  }

  struct Memory {
    int chunks;  // behind which the state is negligible; zero if that is more than `reach`
    float gain;  // a bound on log2 of what they leave of a state
  };

  __device__ __forceinline__ Memory memory(int reach, bool takes_unit_keys) const {
    float bound = 0;  // base 2, on what the chunks seen so far leave of a state
    for (int seen = 0; seen < reach; seen += kChunksAtOnce) {
      const float total = bound + warp_running_sum(chunk_bounds(seen, reach, takes_unit_keys));
      if (const unsigned enough = __ballot_sync(kAllLanes, total <= kNegligible); enough != 0) {
        const int chunks = __ffs(static_cast<int>(enough));
        return {seen + chunks, __shfl_sync(kAllLanes, total, chunks - 1)};
      }
      bound = __shfl_sync(kAllLanes, total, kWarpSize - 1);
      // Giving up is always exact. Do so when twice this rate of decay would not be enough.
      if (!(2 * bound * reach <= kNegligible * (seen + kChunksAtOnce))) break;
    }
    return {};
  }

 private:
  __device__ __forceinline__ const uint16_t* key_at(int token, int column) const {
    return static_cast<const uint16_t*>(p_.k.data) +
           p_.k.offset(task_.span.batch, task_.span.begin + token, task_.unit.key_head, column);
  }

  // In lane i < kChunksAtOnce, the bound for the chunk `seen` + i + 1 places before the cut.
  __device__ __forceinline__ float chunk_bounds(int seen, int reach, bool takes_unit_keys) const {
    const int warp = warp_id();
    float sum = 0;
    if (seen + warp / 2 < reach) {
      const int place = task_.place_of(cut_ - seen - 1 - warp / 2, params_.reversed);
      const int first = place * kChunk + warp % 2 * kWarpSize;
      // Lane 4 g + t takes token 8 t + g, whose key's length it can read off a diagonal.
      const RawGates raw = gates_.load(p_, first + lane_id() % 4 * 8 + lane_id() / 4);
      float square = takes_unit_keys ? 1.0F + kUnitKeyError : 1.0F;
      if (!p_.normalize_qk && !takes_unit_keys) {
        square = p_.k.dtype == DType::kFloat16 ? squared_length<Float16>(first)
                                               : squared_length<BFloat16>(first);
      }
      const float stretch = fabsf(1.0F - gates_.beta(p_, raw) * square);
      sum = warp_sum(gates_.log2_decay(p_, raw) + (stretch <= 1.0F ? 0.0F : __log2f(stretch)));
    }
    __syncthreads();
    if (lane_id() == 0) shared_.partial[warp] = sum;
    __syncthreads();
    return lane_id() < kChunksAtOnce
               ? shared_.partial[2 * lane_id()] + shared_.partial[2 * lane_id() + 1]
               : 0.0F;
  }

  // The squared lengths of 32 keys from `token` on, as the diagonal of K K^T. Any order of the
  // columns will do, so each lane takes whole pieces of 16 bytes from every eighth key.
  template <class P>
  __device__ __forceinline__ float squared_length(int token) const {
    constexpr int kPieces = kMaxKeyDim / 32;
    const uint16_t* first = key_at(token + row_of(0), 4 * column_of(0));
    const auto columns = [&](int eighth) {
      const bool real = token + row_of(0) + 8 * eighth < task_.span.length;
      return real ? p_.key_dim - 4 * column_of(0) : 0;
    };
    Frag16 gram[2] = {};
    const auto add = [&](const uint32_t(&rows)[4][4]) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* upper = rows[i / 2 * 2] + i % 2 * 2;
        const uint32_t* lower = rows[i / 2 * 2 + 1] + i % 2 * 2;
        const Left<P> keys{{{upper[0], lower[0], upper[1], lower[1]}}};
        multiply_add(gram[i / 2], keys, transposed(keys));
      }
    };
    if (params_.aligned_inputs && p_.key_dim % 8 == 0) {
      uint32_t pieces[kPieces][4][4] = {};
#pragma unroll
      for (int i = 0; i < 4 * kPieces; ++i) {
        load_if(pieces[i / 4][i % 4], first + i % 4 * 8 * p_.k.stride[1] + i / 4 * 32,
                i / 4 * 32 < columns(i % 4));
      }
      keep_loads_above();
#pragma unroll
      for (int i = 0; i < kPieces; ++i) add(pieces[i]);
    } else {
#pragma unroll 1
      for (int i = 0; i < kPieces; ++i, first += 32 * p_.k.stride[3]) {
        alignas(16) uint32_t rows[4][4];
#pragma unroll
        for (int row = 0; row < 4; ++row) {
          reinterpret_cast<uint4&>(rows[row]) =
              gather_piece(first + row * 8 * p_.k.stride[1], p_.k.stride[3], columns(row) - 32 * i);
        }
        add(rows);
      }
    }
    const AlongRows<float> early = diagonal_of(gram[0]);
    const AlongRows<float> late = diagonal_of(gram[1]);
    const int t = lane_id() % 4;
    return t == 0 ? early.at[0] : t == 1 ? early.at[1] : t == 2 ? late.at[0] : late.at[1];
  }

  const ScanParams& params_;
  const RuleProblem& p_;
  Shared& shared_;
  int cut_;
  Task task_;
  GateReader gates_;
};

__device__ __forceinline__ Window find_window(const ScanParams& params, Shared& shared,
                                              Cut previous, Cut cut, int member) {
  const int stretch = cut.chunk - (previous.chain == cut.chain ? previous.chunk : 0);
  // The block before checks the window, so it must lie within that block's stretch.
  const History history(params, shared, cut, member);
  const bool takes_unit_keys = history.seems_normalised();
  const auto [memory, gain] = history.memory(stretch, takes_unit_keys);
  const bool links = memory == 0 && stretch < cut.chunk && cut.chunk > kLongestReplay;
  if (links) return {Window::kLinked, false, 0, cut.chunk - stretch, 0};
  const int chunks = memory == 0 ? cut.chunk : memory;
  return {chunks <= kLongestReplay ? Window::kReplayed : Window::kSummarised, takes_unit_keys,
          static_cast<int16_t>(fmaxf(gain, -1000.0F)), cut.chunk - chunks, 0};
}

// A chain's last block may overwrite its initial state before the others have read it. So when a
// pool is updated in place, the blocks on both sides of a cut read a copy made here.
__device__ __forceinline__ void fetch_initial_state(const ScanParams& params, Shared& shared,
                                                    Cut cut, int member) {
  const Task task = chain_task(params, cut.chain, member);
  const int slot = params.problem.slots.read_slot(task.sequence);
  shared.loaded.init(1);
  publish_to_async_units();
  shared.loaded.arrive_expecting(StateImage::bytes(params.incoming_dtype));
  shared.initial_state.for_each_box(
      params.incoming_dtype, params.keys_inner, 0, 2,
      state_at(params.keys_inner, slot, task.unit.head, task.unit.first_value),
      [&](void* box, const Coordinates& at) {
        load_box(box, params.initial_state, at, shared.loaded);
      });
}

__device__ __forceinline__ void stash_initial_state(const ScanParams& params, Shared& shared) {
  shared.loaded.wait(0);
  store_bytes(params.stash + blockIdx.x, &shared.initial_state,
              StateImage::bytes(params.incoming_dtype));
  wait_until_stores_have_read();
}

// If few teams are left over, each chain gets the same number. Equal chains are then cut at the
// same tokens, so heads read their interleaved gates together, and no stretch spans two chains.
__device__ __forceinline__ int count_stretches(const ScanParams& params, int length) {
  const int most = max(min(params.teams.count, length / schedule::kShortestStretch), 1);
  const int chains = params.problem.sequences * params.teams.chains_in_sequence.value();
  const int left_over = divide(most, chains).remainder;
  return 12 * left_over <= most ? most - left_over : most;
}

// The chunks before stretch `share` of a chain that has `shares` to itself. The first stretch needs
// no window and later ones fold ever more summaries, so they get shorter along the chain.
__device__ __forceinline__ int balanced_cut(int share, int shares, int chunks) {
  if (share == 0) return 0;
  const float lead = fminf(kWindowCost, chunks - shares);
  const float each = __fdividef(chunks - lead, shares);
  const float taper = fminf(kTaper, __fdividef(0.5F * (each - 1), shares - 1));
  return __float2int_rn(lead + share * (each + taper * (shares - share)));
}

// The cut at the point after `part` of `parts` equal stretches.
__device__ __forceinline__ Cut cut_at(const ScanParams& params, const Shared& shared, int part,
                                      int parts) {
  const int sequences = params.problem.sequences;
  const auto [chain, width, into] = shared.points[part];
  if (width == 0) return {chain, 0};
  const int chunks = width - schedule::kChainCost;
  const auto [shares, left_over] = divide(parts, sequences * params.shape.tracks);
  const bool cut_alike =
      params.knows_lengths && left_over == 0 && width * sequences == shared.line.length();
  const int chunk = cut_alike ? balanced_cut(part - chain * shares, shares, chunks)
                              : max(into - schedule::kChainCost / 2, 0);
  return chunk > 0 && chunk >= chunks ? Cut{chain + 1, 0} : Cut{chain, chunk};
}

// Publishes a mix, or packed whole sequences, if that is faster than cuts. One warp calls this.
__device__ __forceinline__ bool plan_no_cuts(const ScanParams& params, const Shared& shared) {
  const schedule::Mix mix = shared.planner.choose(params);
  const int length = shared.line.length() * params.shape.tracks;
  if (!mix.relays() && !schedule::is_worth_planning(mix.rest, params.shape)) return false;
  if (mix.time > schedule::time_of_cuts(length, params.shape, params.costs)) return false;
  if (blockIdx.x == 0) shared.planner.publish(params, mix, params.workspace->uncut);
  return true;
}

__device__ __forceinline__ void plan_cuts(const ScanParams& params, Shared& shared) {
  const Teams& teams = params.teams;
  const int index = threadIdx.x;
  const auto width = [&](int sequence) { return chain_width(params, sequence); };
  const int length = shared.line.length() * params.shape.tracks;
  const int parts = count_stretches(params, length);
  if (index <= teams.count)
    shared.points[index] =
        shared.line.after(params.problem.sequences, params.shape.tracks, index, parts, width);
  __syncthreads();
  // Whole sequences would move each cut to the nearer end of its chain.
  const int load = index < parts ? length / parts + shared.points[index + 1].to_nearest_chain() -
                                       shared.points[index].to_nearest_chain()
                                 : 0;
  const bool cuts = __syncthreads_or(schedule::time_of_whole(load, params.costs) >
                                     schedule::time_of_cuts(length, params.shape, params.costs));
  const auto cut_of = [&](int at) {
    return cuts ? cut_at(params, shared, at, parts) : Cut{shared.points[at].nearest_chain(), 0};
  };
  const auto [team, member] = teams.size.divide(blockIdx.x);
  const Cut cut = cut_of(team);
  Window window{};
  if (cut.chunk > 0) {
    const bool stashes = params.stash != nullptr && index == kThreads - 1;
    if (stashes) fetch_initial_state(params, shared, cut, member);
    window = find_window(params, shared, cut_of(team - 1), cut, member);
    if (stashes) stash_initial_state(params, shared);
  }
  if (index == 0) params.workspace->windows[blockIdx.x] = window;
  if (blockIdx.x == 0 && index <= teams.count) params.workspace->cuts[index] = cut_of(index);
}

__global__ void __launch_bounds__(kThreads, 1)
    plan_kernel(const __grid_constant__ ScanParams params) {
  cudaTriggerProgrammaticLaunchCompletion();
  if (params.stash != nullptr && threadIdx.x == kThreads - 1) prefetch_map(params.initial_state);
  Shared& shared = shared_storage<Shared>();
  const bool may_choose = !params.knows_lengths && params.problem.sequences <= kMostMixedSequences;
  int width = 0;
  shared.line.measure(params.problem.sequences,
                      [&](int sequence) { return width = chain_width(params, sequence); });
  if (may_choose) shared.planner.note(params, width);
  __syncthreads();
  const bool is_uncut =
      may_choose && __syncthreads_or(warp_id() == 0 && plan_no_cuts(params, shared)) != 0;
  Workspace& plan = *params.workspace;
  if (threadIdx.x == 0 && blockIdx.x == 0) {
    plan.is_uncut = is_uncut;
    if (!is_uncut) plan.uncut.mix = {};
  }
  if (!is_uncut) return plan_cuts(params, shared);
  if (threadIdx.x == 0)
    plan.windows[blockIdx.x] = {};  // so there is nothing to summarise or repair
}

}  // namespace

void start_plan(const ScanParams& params, const Launch& launch) {
  start<plan_kernel>({params.teams.blocks(), kThreads, sizeof(Shared)}, launch, params);
}

}  // namespace gdn::cuda::hopper
