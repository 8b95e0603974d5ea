// The warp that follows the plan: it posts the other roles' work, and loads its inputs. See
// kernel.cuh.
#pragma once

#include "cuda/chunk/sm90/channel/plan.cuh"
#include "cuda/chunk/sm90/channel/ring.cuh"
#include "cuda/chunk/sm90/channel/scalars.cuh"
#include "cuda/rule/sequences.cuh"

namespace gdn::cuda::hopper::channel {

template <bool kReversed>
class Loader {
 public:
  __device__ __forceinline__ explicit Loader(const Params& params)
      : params_(params), p_(params.problem), plan_(shared().plan) {}

  // First the block's part in a relay, and then whole chains.
  __device__ __forceinline__ void run() {
    const int carriers = carrying_blocks(params_);
    int rank = plan_.relayed;
    if (blockIdx.x < carriers) {
      role_ = Job::kTake;
      rank = params_.units_in_sequence.divide(own_ring()).quotient;
    } else if (blockIdx.x < carriers + plan_.groups * plan_.helpers) {
      role_ = Job::kGive;
      const auto [helper, group] = divide(blockIdx.x - carriers, plan_.groups);
      rank = group;
      next_ = helper + kOwnChunks * units();
    }
#pragma unroll 1
    for (;; rank += plan_.groups) {
      int unit = role_ == Job::kTake ? params_.units_in_sequence.divide(own_ring()).remainder : 0;
      if (role_ == Job::kOwn || rank >= plan_.relayed) {
        const auto [turn, drawn] = params_.units_in_sequence.divide(draw_ticket());
        rank = plan_.relayed + turn;
        unit = drawn;
        if (rank >= plan_.sequences) break;
      }
      find_chain(ranking_.sequence_at(p_, rank), unit);
      role_ == Job::kGive ? help(divide(rank, plan_.groups).remainder) : carry();
    }

    in_one_lane([&] { task().chain.consumers = 0; });
    post_task();
    static_assert(kProducers == kStorers);
#pragma unroll 1
    for (int i = 0; i < kProducers; ++i) post_job(Job::kStop, 0, [](Job&) {});
    cudaGridDependencySynchronize();  // the stream's next work must not overtake the kernel before
  }

 private:
  __device__ __forceinline__ int units() const { return params_.units_in_sequence.value(); }

  // The one that is posted next.
  __device__ __forceinline__ Task& task() const { return shared().tasks[tasks_ % kTaskSlots].task; }

  // Without a relay, a block's first ticket is its own number.
  __device__ __forceinline__ int draw_ticket() {
    if (role_ == Job::kTake) shared().has_given_up = true;
    role_ = Job::kOwn;
    if (plan_.relayed == plan_.sequences) return 0;
    if (params_.counters == nullptr || (plan_.relayed == 0 && tasks_ == 0))
      return blockIdx.x + tasks_ * gridDim.x;
    cudaGridDependencySynchronize();
    const int drawn = lane_id() == 0 ? atomicAdd(&params_.counters->tickets, 1) : 0;
    return uniform(drawn) + (plan_.relayed == 0 ? gridDim.x : 0);
  }

  __device__ __forceinline__ void set_unit(Chain& chain, int unit) const {
    const auto [head, part] = params_.units_in_head.divide(unit);
    chain.head = head;
    chain.first_value = part * kUnitColumns;
  }

  __device__ __forceinline__ void find_chain(int sequence, int unit) const {
    const StateSlots& slots = p_.slots;
    const CheckedSequence checked = check_sequence(p_, sequence);
    in_one_lane([&] {
      Task& found = task();
      Chain& chain = found.chain;
      const bool is_halved = role_ == Job::kTake && plan_.sides == 2;
      chain.span = checked.span;
      const bool skipped = checked.read_slot == kNoSlot;
      chain.chunks = skipped ? 0 : ceil_div(checked.span.length, kTokens);
      chain.first_segment = first_segment(p_, sequence);
      set_unit(chain, unit);
      if (is_halved) chain.first_value += own_side() * kTileSide;
      chain.consumers = is_halved || chain.first_value + kTileSide >= p_.value_dim ? 1 : 2;
      found.sequence = sequence;
      found.broken = checked.broken;
      found.first_step = step_.number;
      const bool reads =
          p_.initial_state.present() && !checked.broken && slots.reads_state(sequence);
      found.read_slot = reads ? checked.read_slot : kNoSlot;
      found.write_slot =
          p_.final_state.present() && !skipped ? slots.write_slot(sequence) : kNoSlot;
      found.interval = skipped ? INT32_MAX : slots.interval_of(sequence) / kTokens;
    });
  }

  // The consumers may use the slot until they are two more tasks on.
  __device__ __forceinline__ void post_task() {
    in_one_lane([&] { shared().tasks[tasks_ % kTaskSlots].posted.arrive(); });
    ++tasks_;
    shared().tasks[tasks_ % kTaskSlots].finished.wait(tasks_ / kTaskSlots % 2 ^ 1);
  }

  // A relay comes first in a block's life, so there a step's number is its position in the ring.
  __device__ __forceinline__ void carry() {
    const Task& posted = task();
    const Chain& chain = posted.chain;
    post_task();
#pragma unroll 1
    for (int chunk = 0; chunk < chain.chunks; ++chunk) {
      const bool is_relay = role_ == Job::kTake;
      if (is_relay && step_.number >= kOwnChunks) {
        chunk = take_chunks(chain, chunk);
        if (chunk == chain.chunks) break;
      }
      post_job(Job::kOwn, chunk, [&](Job& job) {
        if (is_relay) Ring(params_, own_ring()).report(own_side(), step_.number + 1 - kBuffers);
        job.chain = chain;
      });
      if (chunk == min(1, chain.chunks - 1)) prefetch_state(posted);
    }
  }

  // Posts the steps of the chunks from `first` on, for as long as the ring brings their factors,
  // and returns the first that is left. A step here takes several cycles for each instruction, and
  // must be shorter than the consumers'. So what is the same in each is worked out beforehand.
  __device__ __forceinline__ int take_chunks(const Chain& chain, int first) {
    if (__any_sync(kAllLanes, shared().has_given_up)) return first;
    const Ring ring(params_, uniform(own_ring()));
    const int chunks = uniform(chain.chunks);
    const bool has_two = uniform(chain.consumers) == 2;
    Coordinates at = values_to_load(chain, kReversed ? chunks - 1 - first : first);
#pragma unroll
    for (auto& coordinate : at.at) coordinate = uniform(coordinate);
    int chunk = first;
#pragma unroll 1
    for (int ready = 0; chunk < chunks; ++chunk, ++step_.number) {
      const int position = step_.number;
      if (ready <= position && (ready = Ring::await_ready(position)) <= position) break;
      const Step before{step_.number - kBuffers};
      before.slot().free.wait(before.parity());
      StepSlot& slot = step_.slot();
      in_one_lane([&] {
        slot.ready.arrive_expecting(kFactorBytes + (has_two ? 2 : 1) * sizeof(Tile) / 2);
        load_values(step_, at, has_two);
        ring.take(position, step_.buffer(), slot.ready);
        slot.job.chain = chain;
        slot.job.kind = Job::kTake;
        slot.job.place = kReversed ? chunks - 1 - chunk : chunk;
        slot.loaded.arrive();
        ring.report(own_side(), position + 1 - kBuffers);
      });
      at.at[1] += kReversed ? -kTokens : kTokens;
    }
    return chunk;
  }

  // A group's helpers take turns over its positions and, within each, its units.
  __device__ __forceinline__ void help(int group) {
    const Chain& chain = task().chain;
#pragma unroll 1
    for (; next_ < chain.chunks * units(); next_ += plan_.helpers) {
      if (__any_sync(kAllLanes, shared().has_given_up)) break;
      const auto [chunk, unit] = params_.units_in_sequence.divide(next_);
      post_job(Job::kGive, chunk, [&, chunk = chunk, unit = unit](Job& job) {
        job.chain = chain;
        set_unit(job.chain, unit);
        job.ring = group * units() + unit;
        job.position = given_ + chunk;
      });
    }
    next_ -= chain.chunks * units();
    given_ += chain.chunks;
  }

  // fill(job) runs in one lane, once the step's buffer is free.
  template <class Function>
  __device__ __forceinline__ void post_job(Job::Kind kind, int chunk, Function fill) {
    const Step before{step_.number - kBuffers};
    before.slot().free.wait(before.parity());
    StepSlot& slot = step_.slot();
    Job& job = slot.job;
    const bool produces = kind != Job::kStop;
    if (produces) {
      // More loads under way would gain no bandwidth, and every other access would queue behind
      // them.
      const Step earlier{step_.number - kProducers};
      earlier.slot().loaded.wait(earlier.parity());
    }
    in_one_lane([&] {
      fill(job);
      job.kind = kind;
      job.place = kReversed ? job.chain.chunks - 1 - chunk : chunk;
      if (produces) load_keys(job, slot.loaded);
      if (kind != Job::kOwn) return slot.ready.arrive();
      slot.ready.arrive_expecting(job.chain.consumers * sizeof(Tile) / 2);
      load_values(step_, values_to_load(job.chain, job.place), job.chain.consumers == 2);
    });
    if (produces) fetch_scalars(params_, step_);
    in_one_lane([&] { slot.loaded.arrive(); });
    ++step_.number;
  }

  // Consumers load a state straight into their registers, a few lines at a time.
  __device__ __forceinline__ void prefetch_state(const Task& task) const {
    constexpr int kLineFloats = 32;
    constexpr int kLines = kChannels * kUnitColumns / kLineFloats;
    if (task.read_slot == kNoSlot) return;
    const View<4>& states = p_.initial_state;
    const Chain& chain = task.chain;
#pragma unroll 1
    for (int line = lane_id(); line < kLines; line += kWarpSize) {
      const int outer = line % kChannels, inner = line / kChannels * kLineFloats;
      const int key = states.stride[3] == 1 ? outer : inner;
      const int value = chain.first_value + outer + inner - key;
      if (key < p_.key_dim && value < p_.value_dim)
        prefetch_to_l2(
            element_address(states, states.offset(task.read_slot, chain.head, key, value)));
    }
  }

  // Nothing that is loaded is needed again, so L2 drops that first and keeps the rings.
  __device__ __forceinline__ void load_keys(const Job& job, Barrier& done) const {
    Buffer& buffer = step_.buffer();
    Coordinates at = tile_at<kTokens>(p_, job.chain.span, job.place, job.chain.head, 0);
    done.expect(sizeof buffer.kq + kTokens * kChannels * size_of(params_.gates.raw.dtype));
    load_box(buffer.rest, params_.g, at, done, kEvictFirst);
    const auto [quotient, remainder] = params_.siblings.divide(job.chain.head);
    at.at[2] = p_.tiled_heads ? remainder : quotient;
#pragma unroll
    for (int i = 0; i < 2; ++i, at.at[0] += kTileSide) {
      load_box(buffer.kq + i, params_.k, at, done, kEvictFirst);
      load_box(from_half(buffer.kq + i, 1), params_.q, at, done, kEvictFirst);
    }
  }

  // Columns past the last one supply the zeros of a reverse scan without dO.
  __device__ __forceinline__ Coordinates values_to_load(const Chain& chain, int place) const {
    const bool are_zero = kReversed && params_.zero_values;
    return tile_at<kTokens>(p_, chain.span, place, chain.head,
                            are_zero ? p_.value_dim : chain.first_value);
  }

  __device__ __forceinline__ void load_values(Step step, Coordinates at, bool has_two) const {
    Tile& values = step.buffer().values;
    load_box(&values, params_.v, at, step.slot().ready, kEvictFirst);
    at.at[0] += kTileSide;
    if (has_two) load_box(from_half(&values, 1), params_.v, at, step.slot().ready, kEvictFirst);
  }

  const Params& params_;
  const RuleProblem& p_;
  const Plan& plan_;
  Ranking ranking_;
  Job::Kind role_ = Job::kOwn;
  Step step_{0};
  uint32_t tasks_ = 0;  // posted so far
  int next_ = 0;        // a helper's next turn, from the chain's start
  int given_ = 0;       // the positions of earlier chains
};

}  // namespace gdn::cuda::hopper::channel
