// The rule token by token. A block keeps some value columns of one sequence's head in registers, so
// the state is read once and written once. With D the decays of a token, both products take the
// state from before it:
//
//   u = beta (v - D S^T k)        o = scale (D S^T q + (k . q) u)        S = S D + k u^T
//
// The warps work in rounds. Each puts the inputs of one step in shared memory; they meet; then each
// *consumer* runs all those steps on its own columns. Every warp is a consumer, except that a small
// batch gets one more to stage its token. Blocks past the last sequence zero the padding tokens.
#include <algorithm>

#include "cuda/backends.hpp"
#include "cuda/decode/one_token.hpp"
#include "cuda/decode/short_sequences.hpp"
#include "cuda/decode/state_tile.cuh"
#include "cuda/decode/steps.cuh"
#include "cuda/layer/sm90_features.cuh"
#include "cuda/primitives/divisor.hpp"
#include "cuda/primitives/forget.cuh"
#include "cuda/rule/padding.cuh"
#include "cuda/runtime/launch.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kMaxWarps = 4;
constexpr int kMaxThreads = kMaxWarps * kWarpSize;
constexpr int kResidentBlocks = 4;       // of that size, on one multiprocessor
constexpr int kResidentShortBlocks = 3;  // the walk over sequences takes more registers

constexpr int kMaxPaddingBlocks = 128;

// What a kernel is compiled for. All of them sum in the same order.
enum class Form {
  kWhole,    // K is 128, and V a multiple of a block's columns: no bounds to check
  kPaired,   // the same for a small batch, whose time is that of its chain of loads
  kPlain,    // any K and V that are multiples of four
  kGeneral,  // also trees, gk, gv, a beta for each value, and q, k and v with any strides
};
constexpr int kWholeKeyShift = 3;

struct Params {
  Divisor tiles;      // blocks for each head
  Divisor heads;      // value heads
  Divisor key_heads;  // gives the key head: as the remainder if heads are tiled, else the quotient
  int key_shift;      // log2 of the key lanes
  int warps;
  int consumers;     // the first warps, which hold the state
  int share_bytes;   // what a block prefetches of the initial state; zero unless it is dense
  int usual_length;  // of every sequence, if they are all alike
  int padding_blocks;
  int rows;                  // of the grid of short sequences
  int too_long;              // the fewest tokens of a sequence that is not short
  RecurrentProblem problem;  // the strides of its states and of its tokens' inputs count bytes

  GDN_HOST_DEVICE int warp_columns() const { return kWarpRun >> key_shift; }
};

template <bool kGeneral>
struct Shared {
  StepInputs<kGeneral> steps[kMaxWarps];
  // Where a tree's branches start. The slot that this came from may hold a draft's state by then.
  uint4 initial_state[kGeneral ? kTileKeys * kMaxThreads : 1];
  DraftTree tree;
};

__device__ __forceinline__ Unit unit_of(const Params& params) {
  const RuleProblem& p = params.problem.rule;
  const auto [sequence_head, tile] = params.tiles.divide(blockIdx.x);
  const auto [sequence, head] = params.heads.divide(sequence_head);
  const auto [grouped, tiled] = params.key_heads.divide(head);
  const int columns = params.consumers * params.warp_columns();
  return {sequence,       head,
          tile,           p.tiled_heads ? tiled : grouped,
          tile * columns, min((tile + 1) * columns, p.value_dim)};
}

// A head's blocks each bring one contiguous share of its state into L2. Memory serves that faster
// than the tiles' own short rows, and a prefetch holds up none of the loads behind it.
__device__ __forceinline__ void prefetch_share(const Params& params, const Unit& unit, int slot) {
  if (threadIdx.x != 0 || params.share_bytes == 0) return;
  const char* head = address_of(params.problem.rule.initial_state, slot, unit.head);
  prefetch_in_bulk(head + unit.tile * params.share_bytes, params.share_bytes);
}

// Runs a staged step on the columns of one consumer.
template <bool kGeneral, class Tile, class Emit>
__device__ __forceinline__ void run_step(const RecurrentProblem& problem, const Unit& unit,
                                         const StepInputs<kGeneral>& inputs, Tile& state,
                                         Emit emit) {
  const Step step = inputs.step;
  if (kGeneral && problem.gk.present()) state.scale_keys(inputs.key_decay);
  const int column = state.own_value() - unit.first_column;
  const float decay = inputs.decay[column];
  const float v = inputs.v[column];
  const float beta = inputs.beta[column] * inputs.k_factor;
  const float2 sums = state.project(inputs.k, inputs.q);
  const float u = beta * fmaf(-decay * inputs.k_factor, sums.x, v);
  if (!kGeneral || step.emits) {
    emit(step.token, inputs.q_factor * fmaf(inputs.k_dot_q, u, decay * sums.y));
  }
  if (step.advances) {
    const float* decays = inputs.decay + state.first_value() - unit.first_column;
    state.update(*reinterpret_cast<const Run*>(decays), inputs.k, u);
  }
  if (inputs.checkpoint_slot != kNoSlot) {
    state.store(problem.rule.checkpoint_state, inputs.checkpoint_slot, unit.head);
  }
}

template <Contiguous kAxis, Form kForm>
__device__ __forceinline__ void run_unit(const Params& params, const Unit& unit, int warp,
                                         bool prefetched) {
  constexpr bool kGeneral = kForm == Form::kGeneral;
  constexpr bool kPaired = kForm == Form::kPaired;
  constexpr bool kWhole = kPaired || kForm == Form::kWhole;
  // A load that follows the state's loads waits for them, so staging first hides it behind the
  // prefetch. On an H100 that pays for V-first states, and costs K-first ones 2% at large batches.
  constexpr bool kStagesFirst = kPaired || kAxis == Contiguous::kKeys;
  const RecurrentProblem& problem = params.problem;
  const RuleProblem& p = problem.rule;
  Shared<kGeneral>& shared = shared_storage<Shared<kGeneral>>();
  // Waiting for the offsets would put a second trip to memory before the first step. So each warp
  // fetches the token that is its own if the sequences are all alike, and checks later.
  const int turn = params.warps - 1 - warp;  // the step of a round that this warp stages
  const bool packed = p.cu_seqlens.present();
  Span span{packed ? 0 : unit.sequence, packed ? unit.sequence * params.usual_length : 0, p.tokens};
  PendingToken<kGeneral> token;
  int token_at = -1;
  if (!kGeneral && turn < params.usual_length && span.begin + turn < p.tokens) {
    token_at = span.begin + turn;
    token = {p, unit, span.batch, token_at};
  }
  const PendingSpan pending_span(p, unit.sequence);
  const PendingIndex pending_write(p.slots.write, unit.sequence);

  const int read_slot = p.slots.read_slot(unit.sequence);
  const bool skipped = read_slot == kNoSlot;
  const bool reads =
      read_slot >= 0 && p.initial_state.present() && p.slots.reads_state(unit.sequence);
  if (reads && !prefetched) prefetch_share(params, unit, read_slot);
  const bool carries = warp < params.consumers;
  StateTile<kAxis, kWhole> state(p.key_dim, p.value_dim, kWhole ? kWholeKeyShift : params.key_shift,
                                 unit.first_column + warp * params.warp_columns());
  if (!kStagesFirst && carries) state.load(p.initial_state, read_slot, unit.head, reads);

  const CheckedSpan checked = pending_span.read(p, unit.sequence);
  span = checked.span;
  const int given_write_slot = pending_write.read(p.slots.write.dtype);
  const bool broken =
      checked.broken || read_slot == kBadSlot ||
      (p.slots.write.present() && p.slots.is_past(given_write_slot, p.slots.final_rows)) ||
      has_bad_checkpoint(p.slots, unit.sequence, span.length);
  int write_slot = kNoSlot;
  if (p.final_state.present()) {
    write_slot = p.slots.write.present() ? p.slots.checked(given_write_slot, p.slots.final_rows)
                                         : p.slots.write_slot(unit.sequence);
  }

  char* const first_output =
      element_address(p.o, p.o.offset(span.batch, span.begin, unit.head, state.own_value()));
  const auto emit = [&](int token, float value) {
    char* const address = first_output + token * (p.o.stride[1] * size_of(p.o.dtype));
    if (carries && state.reports()) store_float(address, p.o.dtype, value);
  };
  if (skipped) {
    if (p.slots.keeps_skipped_rows) return;
#pragma unroll 1
    for (int token = 0; token < span.length; ++token) emit(token, 0);
    return;
  }

  Schedule<kGeneral> schedule(problem, unit.sequence, span.length, shared.tree);
  // A tree's last token need not be the last to run.
  const bool ends_early = kGeneral && problem.parents.present() && span.length > 0;
  // What the first round starts from: a slot, kNoSlot for zeros, or kBadSlot for NaN.
  int origin = broken ? kBadSlot : reads ? read_slot : kNoSlot;
  forget(origin);
  for (constexpr int kLaterRound = kBadSlot - 1;; origin = kLaterRound) {
    const bool first_round = origin != kLaterRound;
    if (!kGeneral) forget(span.batch);

    Step own_step;
    const int steps = schedule.take(problem, params.warps, turn, own_step);
    if (turn < steps) {
      if (span.begin + own_step.token != token_at) {
        token = {p, unit, span.batch, span.begin + own_step.token};
      }
      token.stage(problem, unit, span, own_step, shared.steps[turn]);
    }
    token = {};  // frees its registers for the steps
    token_at = -1;
    if (kStagesFirst && first_round && carries) {
      state.load(p.initial_state, origin, unit.head, origin >= 0);
    }
    __syncthreads();
    if (first_round && carries) {
      state.widen_loaded(p.initial_state.dtype);
      if (origin == kBadSlot) state.fill(NAN);
      if (kGeneral && problem.parents.present()) {
        state.save(shared.initial_state + threadIdx.x, kMaxThreads);
      }
    }

#pragma unroll 1
    for (int i = 0; carries && i < steps; ++i) {
      if (kGeneral && shared.steps[i].step.restarts) {
        state.restore(shared.initial_state + threadIdx.x, kMaxThreads);
      }
      run_step(problem, unit, shared.steps[i], state, emit);
      if (ends_early && write_slot != kNoSlot && shared.steps[i].step.token + 1 == span.length) {
        state.store(p.final_state, write_slot, unit.head);
      }
    }
    if (schedule.done()) break;
    __syncthreads();
  }
  if (carries && !ends_early && write_slot != kNoSlot)
    state.store(p.final_state, write_slot, unit.head);
}

// Shared memory has room for four blocks of the general form only in compute capabilities 9 and 10,
// and in the latter its scalar accesses to states would spill.
constexpr int resident_blocks([[maybe_unused]] Contiguous axis, Form form) {
#if __CUDA_ARCH__ / 100 == 9
  const bool fits = true;
#elif __CUDA_ARCH__ / 100 == 10
  const bool fits = axis != Contiguous::kNeither;
#else
  const bool fits = false;
#endif
  return form != Form::kGeneral || fits ? kResidentBlocks : kResidentBlocks - 1;
}

template <Contiguous kAxis, Form kForm>
__global__ void __launch_bounds__(kMaxThreads, resident_blocks(kAxis, kForm))
    recurrent_kernel(const __grid_constant__ Params params) {
  const RuleProblem& p = params.problem.rule;
  const int warp = warp_id();
  const Unit unit = unit_of(params);
  if (unit.sequence >= p.sequences) {
    wait_for_previous_kernel();
    const int block = gridDim.x - 1 - blockIdx.x;
    return fill_padding_outputs(p, block * params.warps + warp,
                                params.padding_blocks * params.warps);
  }
  const bool prefetches_at_once = kForm != Form::kPaired && !p.slots.read.present();
  if (prefetches_at_once) prefetch_share(params, unit, unit.sequence);
  wait_for_previous_kernel();
  run_unit<kAxis, kForm>(params, unit, warp, prefetches_at_once);
}

// Row r of the grid takes the short ones among sequences r, r + rows, ..., so that a batch with
// none costs little however many sequences it has.
template <Contiguous kAxis>
__global__ void __launch_bounds__(kMaxThreads, kResidentShortBlocks)
    short_sequences_kernel(const __grid_constant__ Params params) {
  admit_next_kernel();
  const RuleProblem& p = params.problem.rule;
  const int row = unit_of(params).sequence;
  bool has_work = false;
  if (const int mine = row + params.rows * lane_id(); mine < p.sequences) {
    const int length = span_of(p, mine).length;
    has_work = p.slots.read_slot(mine) != kNoSlot && length < params.too_long &&
               (length > 0 || p.final_state.present());
  }
#pragma unroll 1
  for (unsigned left = __ballot_sync(kAllLanes, has_work); left != 0; left &= left - 1) {
    Unit unit = unit_of(params);
    unit.sequence += params.rows * (__ffs(static_cast<int>(left)) - 1);

    run_unit<kAxis, Form::kPlain>(params, unit, warp_id(), false);
    __syncthreads();
  }
  if (blockIdx.x == gridDim.x - 1) wait_for_previous_kernel();
}

bool states_have_runs(const RuleProblem& p, Contiguous axis) {
  const int index = axis == Contiguous::kValues ? 3 : 2;
  const int length = axis == Contiguous::kValues ? p.value_dim : p.key_dim;
  return has_runs(p.initial_state, index, length) && has_runs(p.final_state, index, length) &&
         has_runs(p.checkpoint_state, index, length);
}

bool needs_general_kernel(const RecurrentProblem& problem) {
  const RuleProblem& p = problem.rule;
  return problem.parents.present() || problem.gk.present() || problem.gv.present() ||
         problem.value_beta.present() || !has_runs(p.q, 3, p.key_dim) ||
         !has_runs(p.k, 3, p.key_dim) || !has_runs(p.v, 3, p.value_dim);
}

RecurrentProblem as_recurrent(const RuleProblem& p) {
  RecurrentProblem problem;
  problem.rule = p;
  return problem;
}

Params params_of(const RecurrentProblem& problem, int usual_length, int device) {
  Params params{};
  params.problem = problem;
  RuleProblem& p = params.problem.rule;
  for (View<4>* view : {&p.q, &p.k, &p.v, &p.initial_state, &p.final_state, &p.checkpoint_state,
                        &params.problem.gk, &params.problem.gv, &params.problem.value_beta}) {
    count_strides_in_bytes(*view);
  }
  count_strides_in_bytes(p.g);
  count_strides_in_bytes(p.beta);

  params.usual_length = usual_length;
  params.key_shift = key_shift_of(p.key_dim);
  const int head_warps = ceil_div(p.value_dim, params.warp_columns());
  const int64_t all_consumers = int64_t{p.sequences} * p.value_heads * head_warps;
  const int resident_warps = kResidentBlocks * kMaxWarps * multiprocessors(device);
  const bool decodes = params.usual_length == 1;
  const bool keys_first = p.initial_state.stride[2] > p.initial_state.stride[3];
  const bool room_to_pair = decodes && 2 * all_consumers <= resident_warps;
  // A warp that loads its state before it stages would hold up any other that waits for the token.
  const bool alone = room_to_pair || (decodes && keys_first && !needs_general_kernel(problem));
  params.consumers = alone ? 1 : std::min(kMaxWarps, head_warps);
  params.warps = room_to_pair ? 2 : params.consumers;
  params.tiles = Divisor(ceil_div(head_warps, params.consumers));
  params.heads = Divisor(p.value_heads);
  params.key_heads = Divisor(p.tiled_heads ? p.key_heads : p.value_heads / p.key_heads);
  // In a single wave that fills the GPU, prefetches only delay the tokens of V-first states.
  const bool crowded = decodes && !room_to_pair && all_consumers <= resident_warps;
  if (has_dense_heads(problem.rule.initial_state, p.key_dim, p.value_dim) &&
      (keys_first || !crowded)) {
    const int head_bytes = p.key_dim * p.value_dim * size_of(p.initial_state.dtype);
    params.share_bytes = head_bytes / params.tiles.value() / kBulkBytes * kBulkBytes;
  }
  if (p.cu_seqlens.present()) {
    params.padding_blocks = std::clamp(p.tokens / params.warps, 1, kMaxPaddingBlocks);
  }
  return params;
}

template <Contiguous kAxis, Form kForm>
void start_kernel(const Params& params, const Launch& launch) {
  constexpr auto kKernel = recurrent_kernel<kAxis, kForm>;
  const RuleProblem& p = params.problem.rule;
  const int64_t blocks = int64_t{p.sequences} * p.value_heads * params.tiles.value();
  // What shared memory leaves to the L1 cache limits the loads in flight.
  const int shared_bytes = static_cast<int>(
      kForm == Form::kGeneral ? sizeof(Shared<true>) : params.warps * sizeof(StepInputs<false>));
  start<kKernel>({blocks + params.padding_blocks, params.warps * kWarpSize, shared_bytes,
                  runs_sm90_code<kKernel>(launch.device)},
                 launch, params);
}

template <Contiguous kAxis>
void start_best_form(const RecurrentProblem& problem, const Params& params, const Launch& launch) {
  if (needs_general_kernel(problem)) {
    start_kernel<kAxis, Form::kGeneral>(params, launch);
  } else if (problem.rule.key_dim == kTileKeys << kWholeKeyShift &&
             problem.rule.value_dim % (params.consumers * params.warp_columns()) == 0) {
    params.warps > params.consumers ? start_kernel<kAxis, Form::kPaired>(params, launch)
                                    : start_kernel<kAxis, Form::kWhole>(params, launch);
  } else {
    start_kernel<kAxis, Form::kPlain>(params, launch);
  }
}

}  // namespace

void run(const RecurrentProblem& problem, const Launch& launch) {
  const RuleProblem& p = problem.rule;
  const bool along_keys = states_have_runs(p, Contiguous::kKeys);
  if (along_keys && !needs_general_kernel(problem) && try_one_token(p, launch)) return;
  const int usual_length =
      p.cu_seqlens.present() ? ceil_div(p.tokens, std::max(p.sequences, 1)) : p.tokens;
  const Params params = params_of(problem, usual_length, launch.device);
  if (states_have_runs(p, Contiguous::kValues)) {
    start_best_form<Contiguous::kValues>(problem, params, launch);
  } else if (along_keys) {
    start_best_form<Contiguous::kKeys>(problem, params, launch);
  } else {
    start_kernel<Contiguous::kNeither, Form::kGeneral>(params, launch);
  }
}

bool can_run_short_sequences(const RuleProblem& p) {
  return !needs_general_kernel(as_recurrent(p)) &&
         (states_have_runs(p, Contiguous::kValues) || states_have_runs(p, Contiguous::kKeys));
}

void run_short_sequences(const RuleProblem& p, int tokens, const Launch& launch) {
  constexpr int kWaves = 4;
  Params params = params_of(as_recurrent(p), 0, launch.device);
  const int row_blocks = p.value_heads * params.tiles.value();
  const int busy_rows =
      ceil_div(kWaves * kResidentBlocks * multiprocessors(launch.device), row_blocks);
  params.rows = std::min(p.sequences, std::max(busy_rows, ceil_div(p.sequences, kWarpSize)));
  params.too_long = tokens;
  const Grid grid{int64_t{params.rows} * row_blocks, params.warps * kWarpSize,
                  static_cast<int>(params.warps * sizeof(StepInputs<false>)), true};
  states_have_runs(p, Contiguous::kValues)
      ? start<short_sequences_kernel<Contiguous::kValues>>(grid, launch, params)
      : start<short_sequences_kernel<Contiguous::kKeys>>(grid, launch, params);
}

}  // namespace gdn::cuda::portable
