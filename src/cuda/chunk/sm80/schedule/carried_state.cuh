// A warp's value columns of the transposed state, from the start of a task to its end.
#pragma once

#include "cuda/chunk/sm80/scan/state_traffic.cuh"
#include "cuda/chunk/sm80/schedule/tasks.cuh"
#include "cuda/chunk/sm80/transfer.cuh"
#include "cuda/primitives/forget.cuh"

namespace gdn::cuda::portable {

// What a scan keeps in shared memory for its schedule.
template <int kColumns>
struct ScheduleStorage {
  TaskQueue queue;
  int16_t watched[kColumns];  // the exponent of each value column at Task::watched
};

// `column` is always the warp's first in its strip.
template <class P, int kKeyFrags, int kRows, class Rows = StateRows<P, kKeyFrags>>
struct CarriedState {
  Rows rows[kRows];

  __device__ __forceinline__ static bool has_columns(const RuleProblem& p, const Task& task,
                                                     int column) {
    return task.first_value + column <
           (task.source == Assignment::kIdentity ? p.key_dim : p.value_dim);
  }

  __device__ __forceinline__ void start(const RuleProblem& p, const Division& division,
                                        const View<4>& initial, const Task& task, int column) {
    const int source = task.source;
    const int value = task.first_value + column;
#pragma unroll
    for (auto& row : rows) row.fill(source == Assignment::kNaN ? NAN : 0.0F);
    if (source == Assignment::kInitialState && initial.present()) {
      load_rows(rows, p, initial, {task.read_slot, task.head, value});
    } else if (source == Assignment::kIdentity) {
#pragma unroll
      for (int i = 0; i < kRows * kKeyFrags; ++i) {
        const int apart = value + (i / kKeyFrags - i % kKeyFrags) * kFragSide;
        frag(i) = make_frag([&](int e) { return apart + row_of(e) == column_of(e) ? 1.0F : 0.0F; });
      }
    } else if (source >= 0) {
      const ImageFrag* image = image_row(division, source, column / kFragSide);
#pragma unroll
      for (int i = 0; i < kRows * kKeyFrags; ++i) frag(i) = image[i].load<Frag16>();
    }
  }

  __device__ __forceinline__ void store(const RuleProblem& p, const View<4>& states, int slot,
                                        const Task& task, int column) {
    // Or the compiler would unshift a second copy of the state ahead of the caller's loop.
    if constexpr (kNeedsShifts<P>) pin(reinterpret_cast<uint32_t(&)[2]>(rows[0].shift.at));
    store_rows(rows, p, states, {slot, task.head, task.first_value + column});
  }

  __device__ __forceinline__ void store_image(const Division& division, const Task& task,
                                              int column) {
    ImageFrag* image = image_row(division, task.target, column / kFragSide);
#pragma unroll
    for (auto& row : rows) row.remove_shift();
    if (task.source == Assignment::kIdentity) {
#pragma unroll
      for (int i = 0; i < kRows * kKeyFrags; ++i)
        image[i].store(to_right(to_left<Bf16x2>(frag(i))));
    } else {
#pragma unroll
      for (int i = 0; i < kRows * kKeyFrags; ++i) image[i].store(frag(i));
    }
  }

  // As the state at the border of a segment.
  __device__ __forceinline__ void save(const SegmentMatrices& states, int segment, const Task& task,
                                       int column) const {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const int value = task.first_value + column + r * kFragSide;
      if (r == 0 || value / kFragSide < states.rows)
        save_state(rows[r], states, {segment, task.head, value});
    }
  }

  // The next block takes the state before its window as zero. That leaves out at most 2^gain of it,
  // which must be small beside the state at the cut in every value column. It is not if the state
  // was far larger before, or NaN, or if long keys undid the decay.
  //
  // Called at Task::watched, and then at the cut.
  __device__ __forceinline__ void watch(const Division& division, const Task& task, bool at_cut,
                                        int16_t* watched, int column) const {
    forget(column);
    watched += column;
    constexpr int kMargin = 14;  // 10 bits, and 4 between a column's largest element and its norm
#pragma unroll
    for (int r = 0; r < kRows; ++r, watched += kFragSide) {
      const AlongRows<int16_t> now = rows[r].exponents_with_nan();
      if (!at_cut) now.store(watched);
      __syncwarp();
      const AlongRows<int16_t> before(watched);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const bool is_small = before.at[i] + task.gain + kMargin <= now.at[i];
        if (at_cut && (before.at[i] == kExponentOfNaN || !is_small))
          division.plan->mistaken[task.mark] = 1;
      }
    }
  }

  // Z += weights (the rows of one fragment of tokens)
  template <class Tile>
  __device__ __forceinline__ void add(const Left<P> (&weights)[kRows], const Tile& tile,
                                      int token) {
#pragma unroll
    for (int key = 0; key < kKeyFrags; ++key) {
      const Right<P> right = tile.right(token, key * kFragSide);
#pragma unroll
      for (int r = 0; r < kRows; ++r) multiply_add(rows[r].z[key], weights[r], right);
    }
  }

  // Rounds one fragment of keys, and then decays it.
  __device__ __forceinline__ void read(Left<P> (&rounded)[kRows], int key,
                                       const AlongRows<float>& decay) {
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      rounded[r] = to_left<P>(rows[r].z[key]);
      rows[r].z[key] = scaled_rows(rows[r].z[key], decay);
    }
  }

 private:
  __device__ __forceinline__ Frag16& frag(int i) { return rows[i / kKeyFrags].z[i % kKeyFrags]; }
};

// sums += lefts right, for each of a warp's fragments of value columns.
template <class P, int kRows>
__device__ __forceinline__ void multiply_add(Frag16 (&sums)[kRows], const Left<P> (&lefts)[kRows],
                                             const Right<P>& right) {
#pragma unroll
  for (int r = 0; r < kRows; ++r) multiply_add(sums[r], lefts[r], right);
}

// Only one of a piece's runs reports its gain, so that a window's is the sum over its images.
__device__ __forceinline__ void report_gain(const Division& division, const Task& task,
                                            float lanes_part) {
  const float gain = warp_sum(lanes_part);
  const bool reports = task.source != Assignment::kIdentity && task.first_value == 0;
  if (lane_id() == 0) division.gains[task.target] = reports ? gain : 0.0F;
}

}  // namespace gdn::cuda::portable
