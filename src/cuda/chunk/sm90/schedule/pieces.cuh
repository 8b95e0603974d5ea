// Divides the windows that need summaries into pieces, so that every block of the summary kernel
// has about the same work. Each block works this out for itself, from the same plan.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"
#include "cuda/primitives/scalars.cuh"

namespace gdn::cuda::hopper {

// Windows are listed member by member, so that linked ones, and their pieces, are consecutive.
class Pieces {
 public:
  // Called by the whole block. False if there are no pieces.
  __device__ __forceinline__ bool plan(const ScanParams& params) {
    const Teams& teams = params.teams;
    const int index = threadIdx.x;
    if (index < kListed) list_window(params, index);
    if (!__syncthreads_or(index < kListed && entries_[index].chunks > 0)) return false;
    price_length(teams.blocks());
    __syncthreads();
    if (warp_id() == 0) number_pieces();
    __syncthreads();
    if (index == 0) {
      const auto [team, member] = teams.size.divide(blockIdx.x);
      const int mine = member * teams.count + team;
      int first = mine;
      while (entries_[first].linked) --first;
      params.workspace->folds[blockIdx.x] = {first_piece_[first], first_piece_[mine + 1],
                                             entries_[first].first_chunk == 0};
    }
    return true;
  }

  __device__ __forceinline__ int count() const { return first_piece_[kListed]; }

  // The run from the identity that gives a piece's M, or from zero that gives its N.
  __device__ __forceinline__ Task task(const ScanParams& params, int piece, bool is_m) const {
    int index = 0;
#pragma unroll
    for (int i = 0; i < kInLane; ++i) {
      index +=
          __popc(__ballot_sync(kAllLanes, first_piece_[1 + i * kWarpSize + lane_id()] <= piece));
    }
    const Entry& entry = entries_[index];
    const int part = piece - first_piece_[index];
    const int parts = first_piece_[index + 1] - first_piece_[index];
    const Divisor::Result length = divide(entry.chunks, parts);
    const auto boundary = [&](int at) {
      return entry.first_chunk + at * length.quotient + min(at, length.remainder);
    };
    Task task = chain_task(params, entry.chain, entry.member);
    task.start = is_m ? Task::kIdentity : Task::kZero;
    task.first_chunk = boundary(part);
    task.first_output_chunk = task.end_chunk = boundary(part + 1);
    return task;
  }

 private:
  static constexpr int kInLane = ceil_div(kMaxBlocks, kWarpSize);
  static constexpr int kListed = kInLane * kWarpSize;
  static constexpr int kCandidates = kThreads / kWarpSize;
  // In chunks of a summary run.
  static constexpr float kPieceCost = 3.0F;
  static constexpr float kFoldCost = 0.45F;

  // About ceil(chunks / length). Any count is valid, as long as every block finds the same.
  __device__ __forceinline__ static int count_pieces(int chunks, int length) {
    return chunks == 0 ? 0 : 1 + static_cast<int>(__fdividef(chunks - 0.5F, length));
  }

  struct Entry {
    int chain;
    int first_chunk;
    int chunks : 26;  // zero if nobody needs its summary
    int member : 4;
    unsigned linked : 1;
  };

  __device__ __forceinline__ void list_window(const ScanParams& params, int index) {
    const Teams& teams = params.teams;
    Entry entry{};
    if (index < teams.blocks()) {
      const auto [member, team] = divide(index, teams.count);
      const Window* window = params.workspace->windows + team * teams.size.value() + member;
      const Cut cut = params.workspace->cuts[team];
      const bool followed =
          team + 1 < teams.count && window[teams.size.value()].kind == Window::kLinked;
      const bool needed = window->kind != Window::kReplayed || followed;
      entry = {cut.chain, window->first_chunk, needed ? max(cut.chunk - window->first_chunk, 0) : 0,
               member, window->kind == Window::kLinked};
    }
    entries_[index] = entry;
  }

  // Each warp prices one piece length. Short pieces spread well, but make long chains of folds.
  __device__ __forceinline__ void price_length(int blocks) {
    int longest = 0;
    int chunks = 0;
    int runs = 0;
#pragma unroll
    for (int i = 0; i < kInLane; ++i) {
      const Entry& entry = entries_[i * kWarpSize + lane_id()];
      longest = max(longest, int{entry.chunks});
      chunks += entry.chunks;
      runs += entry.chunks > 0 && !entry.linked;
    }
    longest = __reduce_max_sync(kAllLanes, longest);
    runs = max(__reduce_add_sync(kAllLanes, runs), 1);
    const int pairs = max(blocks / 2, 1);
    const int even_share = count_pieces(__reduce_add_sync(kAllLanes, chunks), pairs);

    // Half of the candidates divide the longest window evenly; the rest lie just above the length
    // that would fill every pair of blocks once.
    const int warp = warp_id();
    const int step = warp / 2;
    const int length = warp % 2 == 0 ? count_pieces(longest, step + 1)
                                     : min(even_share + ceil_div(even_share * step, 12), longest);
    int pieces = 0;
#pragma unroll
    for (int i = 0; i < kInLane; ++i)
      pieces += count_pieces(entries_[i * kWarpSize + lane_id()].chunks, length);
    pieces = __reduce_add_sync(kAllLanes, pieces);
    if (lane_id() == 0) {
      lengths_[warp] = length;
      prices_[warp] = pieces > 2 * blocks ? INFINITY
                                          : count_pieces(pieces, pairs) * (length + kPieceCost) +
                                                __fdividef(kFoldCost * pieces, runs);
    }
  }

  __device__ __forceinline__ void number_pieces() {
    const unsigned price = __float_as_uint(prices_[lane_id() % kCandidates]);
    const unsigned cheapest =
        __ballot_sync(kAllLanes, price == __reduce_min_sync(kAllLanes, price));
    const int length = lengths_[__ffs(static_cast<int>(cheapest)) - 1];
    int counts[kInLane];
    int mine = 0;
#pragma unroll
    for (int i = 0; i < kInLane; ++i) {
      counts[i] = count_pieces(entries_[lane_id() * kInLane + i].chunks, length);
      mine += counts[i];
    }
    int first = warp_running_sum(mine) - mine;
    if (lane_id() == 0) first_piece_[0] = 0;
#pragma unroll
    for (int i = 0; i < kInLane; ++i)
      first_piece_[lane_id() * kInLane + i + 1] = first += counts[i];
  }

  Entry entries_[kListed];
  int16_t first_piece_[kListed + 1];
  int lengths_[kCandidates];
  float prices_[kCandidates];
};

}  // namespace gdn::cuda::hopper
