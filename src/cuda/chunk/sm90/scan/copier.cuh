// How a producer moves data between a buffer and device memory. One thread of one warp starts every
// copy; all the warps call these functions, once the buffer is free.
#pragma once

#include "cuda/chunk/sm90/scan/pipeline.cuh"
#include "cuda/primitives/scalars.cuh"

namespace gdn::cuda::hopper {

// Without kOutputs, nothing ever leaves through a buffer.
template <int kKeyTiles, bool kOutputs, bool kReversed>
class Copier {
 public:
  // `barrier` names the warpgroup's own barrier.
  __device__ __forceinline__ Copier(const ScanParams& params, int warp, int barrier)
      : params_(params), p_(params.problem), warp_(warp), barrier_(barrier) {}

  __device__ __forceinline__ static bool needs_queries(const Task& task, int chunk) {
    return kReversed || (kOutputs && chunk >= task.first_output_chunk);
  }

  __device__ __forceinline__ void load_keys(Buffer& buffer, const Task& task, int chunk) const {
    if (!params_.aligned_inputs) return gather_chunk(buffer, task, chunk);
    as_copier([&] {
      if (buffer.outgoing == Outgoing::kSent) return;
      if (kOutputs && buffer.outgoing == Outgoing::kState) empty(buffer);
      start_keys(buffer, task, chunk);
    });
  }

  // For this producer's next chunk: does the same if the phase of `done` with this parity is
  // already over, and otherwise brings the keys and queries as far as L2.
  __device__ __forceinline__ void look_ahead(Buffer& buffer, uint32_t parity, const Task& task,
                                             int chunk) const {
    as_copier([&] {
      if (!params_.aligned_inputs || chunk >= task.end_chunk) return;
      if (chunk < task.first_chunk + 2 || !buffer.done.is_over(parity) ||
          buffer.outgoing == Outgoing::kState)
        return prefetch(task, chunk);
      start_keys(buffer, task, chunk);
      buffer.outgoing = Outgoing::kSent;
    });
  }

  // This comes a while after load_keys(), when the last output has had time to leave.
  __device__ __forceinline__ void load_values(Buffer& buffer, const Task& task, int chunk) const {
    if (!params_.aligned_inputs) return;
    as_copier([&] {
      const Coordinates at = tile_of(task, chunk, task.unit.head, first_value(task));
      if (kOutputs) wait_until_stores_have_read();
      buffer.t_ready.arrive_expecting(sizeof(buffer.v));
      load_box(&buffer.v[0], params_.v, at, buffer.t_ready);
      load_box(&buffer.v[1], params_.v, next_tile(at), buffer.t_ready);
      expect_output(buffer, task, chunk, at);
    });
  }

  __device__ __forceinline__ void load_summary(Buffer& buffer, const Summary& summary) const {
    as_copier([&] {
      empty(buffer);
      buffer.loaded.arrive_expecting(sizeof summary);
      load_bytes(&buffer.summary(), &summary, sizeof summary, buffer.loaded);
      buffer.t_ready.arrive();
    });
  }

  __device__ __forceinline__ void exchange_states(Buffer& buffer, const Task& task) const {
    flush(buffer);
    if (task.loads_state() && !params_.aligned_state) gather_state(buffer, task);
    as_copier([&] {
      const bool copied = task.loads_state() && params_.aligned_state;
      const int bytes = StateImage::bytes(params_.incoming_dtype);
      buffer.loaded.arrive_expecting(copied ? bytes : 0);
      if (task.start == Task::kStashed) {
        load_bytes(&buffer.state(), params_.stash + task.source, bytes, buffer.loaded);
      } else if (copied) {
        buffer.state().for_each_box(
            params_.incoming_dtype, params_.keys_inner, 0, 2,
            state_at(params_.keys_inner, task.source, task.unit.head, task.unit.first_value),
            [&](void* box, const Coordinates& at) {
              load_box(box, params_.initial_state, at, buffer.loaded);
            });
      }
      const Task::Finished& finished = task.finished;
      buffer.outgoing = task.stores_state() ? Outgoing::kState : Outgoing::kNothing;
      buffer.destination =
          state_at(params_.keys_inner, finished.slot, finished.head, finished.first_value);
      buffer.t_ready.arrive();
    });
  }

  __device__ __forceinline__ void flush(Buffer& buffer) const {
    as_copier([&] { empty(buffer); });
  }

 private:
  template <class Function>
  __device__ __forceinline__ void as_copier(Function function) const {
    if (warp_ != kCopierWarp) return;
    if (is_elected()) function();
    __syncwarp();
  }

  __device__ __forceinline__ void start_keys(Buffer& buffer, const Task& task, int chunk) const {
    const Coordinates at = tile_of(task, chunk, task.unit.key_head, 0);
    buffer.kq.load<kKeyTiles>(params_, at, needs_queries(task, chunk), buffer.loaded,
                              kEvictNormally);
    if (kOutputs && buffer.outgoing == Outgoing::kOutput) send_output(buffer);
  }

  __device__ __forceinline__ void prefetch(const Task& task, int chunk) const {
    Coordinates at = tile_of(task, chunk, task.unit.key_head, 0);
#pragma unroll
    for (int i = 0; i < kKeyTiles; ++i, at.at[0] += kTileSide) {
      prefetch_box(params_.k, at);
      if (needs_queries(task, chunk)) prefetch_box(params_.q, at);
    }
  }

  __device__ __forceinline__ static Coordinates next_tile(Coordinates at) {
    at.at[0] += kTileSide;
    return at;
  }

  __device__ __forceinline__ Coordinates tile_of(const Task& task, int chunk, int head,
                                                 int column) const {
    return tile_at(p_, task.span, task.place_of(chunk, kReversed), head, column);
  }

  // Columns past the last one supply V = 0, which M needs, and a reverse pass without dO.
  __device__ __forceinline__ int first_value(const Task& task) const {
    const bool zero =
        (!kOutputs && task.start == Task::kIdentity) || (kReversed && params_.zero_values);
    return zero ? p_.value_dim : task.unit.first_value;
  }

  __device__ __forceinline__ static void expect_output(Buffer& buffer, const Task& task, int chunk,
                                                       Coordinates at) {
    at.at[0] = task.unit.first_value;
    buffer.outgoing =
        kOutputs && chunk >= task.first_output_chunk ? Outgoing::kOutput : Outgoing::kNothing;
    if (kOutputs) buffer.destination = at;
  }

  __device__ __forceinline__ void send_output(Buffer& buffer) const {
    store_box(params_.o, buffer.destination, &buffer.v[0]);
    store_box(params_.o, next_tile(buffer.destination), &buffer.v[1]);
  }

  // Stores whatever the buffer holds, and waits until it may be overwritten.
  __device__ __forceinline__ void empty(Buffer& buffer) const {
    if (!kOutputs || buffer.outgoing == Outgoing::kNothing) return;
    if (buffer.outgoing == Outgoing::kOutput) {
      send_output(buffer);
    } else {
      Coordinates first = buffer.destination;
      const int slot = first.at[3];
      if (is_apart(slot)) first.at[3] = flip_pool(slot);
      const CUtensorMap& pool = is_apart(slot) ? params_.checkpoint_state : params_.final_state;
      buffer.state().for_each_box(
          params_.outgoing_dtype(slot), params_.keys_inner, 0, 2, first,
          [&](void* box, const Coordinates& at) { store_box(pool, at, box); });
    }
    buffer.outgoing = Outgoing::kNothing;
    wait_until_stores_have_read();
  }

  // What TMA cannot follow, the whole warpgroup gathers.

  __device__ __forceinline__ void gather_state(Buffer& buffer, const Task& task) const {
    constexpr int kAtOnce = 8;
    const View<4>& states = p_.initial_state;
    const int inner = threadIdx.x % kWarpgroupThreads;
    const int values = p_.value_dim - task.unit.first_value;
    const bool keys_inner = params_.keys_inner;
    const int rows = inner >= (keys_inner ? p_.key_dim : values) ? 0
                     : keys_inner                                ? values
                                                                 : p_.key_dim;
    const int64_t step = (keys_inner ? states.stride[3] : states.stride[2]) * size_of(states.dtype);
    const char* element =
        element_address(states, states.offset(task.source, task.unit.head, keys_inner ? inner : 0,
                                              task.unit.first_value + (keys_inner ? 0 : inner)));
    barrier_sync(barrier_, kWarpgroupThreads);
#pragma unroll 1
    for (int first = 0; first < kUnitValues; first += kAtOnce) {
      uint32_t bits[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i, element += step)
        bits[i] = load_bits_if(element, states.dtype, first + i < rows);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i)
        buffer.state().at(first + i, inner) = widen(bits[i], states.dtype);
    }
    barrier_sync(barrier_, kWarpgroupThreads);
  }

  __device__ __forceinline__ void gather_chunk(Buffer& buffer, const Task& task, int chunk) const {
    flush(buffer);
    barrier_sync(barrier_, kWarpgroupThreads);
#pragma unroll 1
    for (int tile = 0; tile < 6; ++tile) {  // k and q in turn, then v
      const bool values = tile >= 4;
      const bool queries = !values && tile % 2 == 1;
      if (queries && !needs_queries(task, chunk)) continue;
      gather_tile<kWarpgroupThreads>(
          reinterpret_cast<Tile*>(&buffer)[tile],
          values    ? p_.v
          : queries ? p_.q
                    : p_.k,
          values ? p_.value_dim : p_.key_dim, task.span, task.place_of(chunk, kReversed),
          values ? task.unit.head : task.unit.key_head,
          values ? first_value(task) + tile % 2 * kTileSide : tile / 2 * kTileSide);
    }
    publish_to_async_units();
    barrier_sync(barrier_, kWarpgroupThreads);
    as_copier([&] {
      expect_output(buffer, task, chunk, tile_of(task, chunk, task.unit.head, 0));
      buffer.loaded.arrive();
      buffer.t_ready.arrive();
    });
  }

  const ScanParams& params_;
  const RuleProblem& p_;

  int warp_;
  int barrier_;
};

}  // namespace gdn::cuda::hopper
