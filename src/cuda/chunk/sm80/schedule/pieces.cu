// Divides the windows into pieces, and lists the runs that summarise them and the folds that
// follow.
//
// A piece maps the transposed state as Z -> Z M + N. A run from zero gives N, and a run from the
// identity with V = 0 gives M. Short pieces spread well over the GPU, but need more folds.
//
// There is one block, with a thread for each seat. The seats are taken sibling by sibling, so that
// linked windows, and their images, are consecutive.
#include "cuda/chunk/sm80/schedule/workspace.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kWarps = kPlanThreads / kWarpSize;
// In steps of a window.
constexpr float kRunCost = 3.0F;
constexpr float kFoldCost = 0.7F;

struct Entry {
  int steps;  // negative if the seat has no window
  bool linked;
};

struct Counts {
  int long_runs;
  int short_runs;
  int pieces;
  int stashes;
  int fold_lists;
};

struct Shared {
  Entry entries[kPlanThreads];  // the last has no seat
  int lengths[kWarps];
  float prices[kWarps];
  Counts of_warps[kWarps];
  int end_piece[kPlanThreads];
};

// One window's pieces, if none may have more than `length` steps.
struct Pieces {
  int count;
  int runs;
  bool are_long;

  __device__ __forceinline__ Pieces(const Division& division, const Entry& entry, int length)
      : count(entry.steps < 0 ? 0 : max(divide(entry.steps + length - 1, length).quotient, 1)),
        runs(count * division.strips + max(count - !entry.linked, 0) * division.key_strips),
        are_long(4 * entry.steps >= 3 * count * length) {}
};

// Each warp prices one length, which divides the longest window into equal parts.
__device__ __forceinline__ void price_length(const Division& division, Shared& shared) {
  constexpr uint64_t kParts = 0x10'0b'08'05'04'03'02'01;  // a byte for each warp
  const int warp = warp_id();
  int longest = 1;
  for (int i = lane_id(); i < division.seats(); i += kWarpSize)
    longest = max(longest, shared.entries[i].steps);
  const int length =
      ceil_div(__reduce_max_sync(kAllLanes, longest), static_cast<int>(kParts >> 8 * warp & 0xff));
  int runs = 0, long_runs = 0, pieces = 0, lists = 0;
  float work = 0;
  for (int i = lane_id(); i < division.seats(); i += kWarpSize) {
    const Entry& entry = shared.entries[i];
    const Pieces mine(division, entry, length);
    runs += mine.runs;
    long_runs += mine.are_long ? mine.runs : 0;
    if (mine.count > 0) work += mine.runs * (__fdividef(entry.steps, mine.count) + kRunCost);
    if (mine.count > 1 || entry.linked || shared.entries[i + 1].linked) {
      pieces += mine.count;
      lists += mine.count > 0 && !entry.linked;
    }
  }
  const auto total = [](int part) { return __reduce_add_sync(kAllLanes, part); };
  const int blocks = division.shape.blocks;
  const float time = fmaxf(ceil_div(total(long_runs), blocks) * (length + kRunCost),
                           __fdividef(warp_sum(work), blocks));
  const float folds = __fdividef(total(pieces), max(total(lists), 1));
  const bool fits = total(runs) <= division.summary_images();
  if (lane_id() == 0) {
    shared.lengths[warp] = length;
    shared.prices[warp] = fits ? time + kFoldCost * folds : INFINITY;
  }
}

__device__ __forceinline__ int cheapest_length(const Shared& shared) {
  int best = 0;
  for (int i = 1; i < kWarps; ++i) best = shared.prices[i] < shared.prices[best] ? i : best;
  return shared.lengths[best];
}

// Replaces each count with its sum over the threads before this one, and returns the totals.
__device__ __forceinline__ Counts number(Counts& counts, Shared& shared) {
  constexpr int Counts::*kFields[] = {&Counts::long_runs, &Counts::short_runs, &Counts::pieces,
                                      &Counts::stashes, &Counts::fold_lists};
  const int warp = warp_id();
#pragma unroll
  for (const auto field : kFields) {
    const int through = warp_running_sum(counts.*field);
    if (lane_id() == kWarpSize - 1) shared.of_warps[warp].*field = through;
    counts.*field = through - counts.*field;
  }
  __syncthreads();
  Counts totals;
#pragma unroll
  for (const auto field : kFields) {
    const int of_warp = lane_id() < kWarps ? shared.of_warps[lane_id()].*field : 0;
    counts.*field += __reduce_add_sync(kAllLanes, lane_id() < warp ? of_warp : 0);
    totals.*field = __reduce_add_sync(kAllLanes, of_warp);
  }
  return totals;
}

// Appends the runs of a window's pieces, in the order of their images.
__device__ __forceinline__ void list_runs(const Division& division, const Window& window, int steps,
                                          int pieces, Assignment* list) {
  const auto [each, spare] = divide(steps, pieces);
  const int step = division.reversed ? -kWindowStep : kWindowStep;
  int image = window.first_image;
  for (int piece = 0, from = window.far; piece < pieces; ++piece) {
    const int to = from + step * (each + (piece < spare));
    const auto append = [&](int strips, int source) {
#pragma unroll 1
      for (int strip = 0; strip < strips; ++strip) {
        *list++ = {window.sequence, window.head,   strip * division.columns,
                   min(from, to),   max(from, to), source,
                   image++};
      }
    };
    if (piece > 0 || window.kind == Window::kLinked)
      append(division.key_strips, Assignment::kIdentity);
    const bool starts_chain = piece == 0 && window.kind == Window::kFromStart;
    append(division.strips, starts_chain ? Assignment::kInitialState : Assignment::kZero);
    from = to;
  }
}

__global__ void __launch_bounds__(kPlanThreads)
    pieces_kernel(const __grid_constant__ Division division) {
  Shared& shared = shared_storage<Shared>();
  Plan& plan = *division.plan;
  const int index = threadIdx.x;
  const auto [sibling, team] = divide(index, division.shape.teams());
  const int seat = team * division.siblings + sibling;
  Window window = index < division.seats() ? plan.windows[seat] : Window{};
  const bool has_window = window.kind != Window::kNone;
  const Entry entry{has_window ? abs(window.cut - window.far) / kWindowStep : -1,
                    window.kind == Window::kLinked};
  shared.entries[index] = entry;
  if (index < kMostSeats) plan.mistaken[index] = 0;
  if (!__syncthreads_or(has_window)) {
    if (index == 0) plan.assignment_count = plan.fold_count = 0;
    return;
  }
  price_length(division, shared);
  __syncthreads();

  const Pieces pieces(division, entry, cheapest_length(shared));
  const bool stashes = division.stashes && has_window && window.leader == seat;
  const bool starts_folds =
      has_window && !entry.linked && (pieces.count > 1 || shared.entries[index + 1].linked);
  Counts before{pieces.are_long ? pieces.runs : 0, pieces.are_long ? 0 : pieces.runs, pieces.count,
                stashes ? division.strips : 0, starts_folds};
  const Counts totals = number(before, shared);
  shared.end_piece[index] = before.pieces + pieces.count;
  __syncthreads();
  if (index == 0) {
    plan.assignment_count = totals.long_runs + totals.short_runs + totals.stashes;
    plan.fold_count = totals.fold_lists;
  }
  if (!has_window) return;

  window.first_image = before.long_runs + before.short_runs;
  window.end_image = window.first_image + pieces.runs;
  plan.windows[seat] = window;
  // The long runs come first, so that the short ones even out the blocks' work.
  list_runs(division, window, entry.steps, pieces.count,
            division.assignments +
                (pieces.are_long ? before.long_runs : totals.long_runs + before.short_runs));
#pragma unroll 1
  for (int strip = 0; stashes && strip < division.strips; ++strip) {
    division.assignments[totals.long_runs + totals.short_runs + before.stashes + strip] = {
        .sequence = window.sequence,
        .head = window.head,
        .first_value = strip * division.columns,
        .source = Assignment::kInitialState,
        .target = division.summary_images() + seat * division.strips + strip};
  }
  if (starts_folds) {
    int last = index;
    while (shared.entries[last + 1].linked) ++last;
    plan.folds[before.fold_lists] = {window.first_image,
                                     shared.end_piece[last] - before.pieces - 1};
  }
}

}  // namespace

void ScanSchedule::start_pieces(const Division& division, const Launch& launch) {
  cuda::start<pieces_kernel>({1, kPlanThreads, sizeof(Shared)}, launch, division);
}

}  // namespace gdn::cuda::portable
