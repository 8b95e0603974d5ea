// The operands of kernel.cu, on their way through a ring of buffers in shared memory.
//
// Four warps fill buffers in the order in which the other eight use them. All twelve meet at one
// barrier before each buffer is used, which also tells the loaders that the buffer before is free.
//
// Two planes leave room for only one buffer. Nothing can overlap then, so the eight warps fill it
// themselves, and have the loaders' registers.
#pragma once

#include "cuda/chunk/sm80/backward.cuh"
#include "cuda/chunk/sm80/gradients/tasks.cuh"

namespace gdn::cuda::portable {

inline constexpr int kKeyTileFrags = 4;
inline constexpr int kKeyTile = kKeyTileFrags * kFragSide;
inline constexpr int kGradientThreads = kSegmentFrags * kWarpSize;

// A segment's rows of a key tile of Q or K. There is no room for padding, so the 16-byte pieces
// of each row are swizzled to put eight consecutive rows in different banks.
template <class P>
struct KeyTile {
  uint4 plane[P::kPlanes][kSegment][kKeyTile / kPiece];

  __device__ __forceinline__ static int piece_of(int row, int column) {
    return (column / kPiece) ^ (row & 7);
  }

  __device__ __forceinline__ Left<P> left(int i, int j) const { return load<Left<P>, false>(i, j); }
  __device__ __forceinline__ Right<P> right(int i, int j) const {
    return load<Right<P>, true>(i, j);
  }

 private:
  template <class Result, bool kTranspose>
  __device__ __forceinline__ Result load(int i, int j) const {
    const LanePlace place = quarters_down();
    const uint4& piece =
        plane[0][i * kFragSide + place.row][piece_of(place.row, j * kFragSide + place.column)];
    return load_operand<Result, kTranspose>(shared_address(&piece), sizeof(plane[0]));
  }
};

// Sixteen value columns of a segment's dO, X, E, S and dS'. All but dO are transposed.
template <class P>
struct ValueSlice {
  StoredFrag<P> d_o[kSegmentFrags], x[kSegmentFrags], e[kSegmentFrags];
  union {
    StoredFrag<P> states[2][kKeyTileFrags];  // a key tile of S and of dS'
    SegmentGates<P> gates;
  };
};

template <class P>
union SegmentBuffer {
  ValueSlice<P> slice;
  KeyTile<P> tile;
};

template <class P>
class SegmentStream {
  static constexpr bool kHasLoaders = P::kPlanes == 1;
  static constexpr int kBuffers = kHasLoaders ? 4 : 1;
  static constexpr int kLoaderThreads = kHasLoaders ? 4 * kWarpSize : kGradientThreads;
  static constexpr int kBarrier = 1;

 public:
  static constexpr int kThreads = kGradientThreads + (kHasLoaders ? kLoaderThreads : 0);
  static constexpr int kNoKeys = -1;
  using Buffers = SegmentBuffer<P>[kBuffers];

  __device__ __forceinline__ SegmentStream(const BackwardParams& params, Buffers& buffers)
      : params_(params), p_(params.problem.forward), buffers_(buffers) {}

  // These two are for the warps that compute, which must ask in the order of feed(). A buffer is
  // theirs until they ask for another.
  __device__ __forceinline__ const ValueSlice<P>& slice(const SegmentTask& task, int head, int key,
                                                        int index) {
    return next([&](SegmentBuffer<P>& buffer) { load(buffer.slice, task, head, key, index); })
        .slice;
  }

  __device__ __forceinline__ const KeyTile<P>& tile(const SegmentTask& task, const Operand& operand,
                                                    int key) {
    return next([&](SegmentBuffer<P>& buffer) { load(buffer.tile, task, operand, key); }).tile;
  }

  // The loaders' whole work.
  __device__ __forceinline__ void feed() {
    for_each_task(p_, [&](const SegmentTask& task) {
      feed_all_tiles(task);
#pragma unroll 1
      for (int member = 0; member < p_.value_heads / p_.key_heads; ++member) {
        const int head = p_.value_head_of(task.key_head, member);
        feed_slices(task, head, kNoKeys);
#pragma unroll 1
        for (int key = 0; key < p_.key_dim; key += kKeyTile) {
          feed_slices(task, head, key);
          feed_tiles(task, key, params_.k, params_.q);
        }
      }
      if (p_.normalize_qk) feed_all_tiles(task);
    });
    for (int i = 2; i < kBuffers; ++i) push([](SegmentBuffer<P>&) {});
  }

 private:
  __device__ __forceinline__ static void meet() { barrier_sync(kBarrier, kThreads); }

  // Warps that also compute have no registers for what the compiler would derive from this ahead.
  __device__ __forceinline__ static int loader() {
    uint32_t thread = threadIdx.x;
    if (!kHasLoaders) pin(thread);
    return thread % kLoaderThreads;
  }

  template <class Function>
  __device__ __forceinline__ const SegmentBuffer<P>& next(Function fill) {
    meet();
    if constexpr (kHasLoaders) return buffers_[count_++ % kBuffers];
    push(fill);
    return buffers_[0];
  }

  template <class Function>
  __device__ __forceinline__ void push(Function fill) {
    constexpr int kAhead = kHasLoaders ? kBuffers - 2 : 0;
    fill(buffers_[count_++ % kBuffers]);
    commit_copies();
    wait_for_copies<kAhead>();
    if (!kHasLoaders || count_ > kAhead) meet();
  }

  // One of a head's slices, with 64 rows of S and dS' from row `key` on. With kNoKeys there are no
  // states, and the last slice brings the gates instead.
  __device__ __forceinline__ void load(ValueSlice<P>& slice, const SegmentTask& task, int head,
                                       int key, int index) const {
    constexpr int kFragBytes = sizeof(StoredFrag<P>);
    const int token_bytes = ceil_div(task.span.length, kFragSide) * kFragBytes;
    const int key_frags = params_.d_states.columns;
    const auto first_of = [&](const SegmentMatrices& matrices) {
      return fragments_of<P>(matrices, {task.segment, head, 0});
    };
    OperandRows(params_.d_o, task.span, head)
        .copy<P, kSegment, kFragSide, kLoaderThreads>(
            0, index * kFragSide, loader(), [&](int plane, int row, int column) {
              return reinterpret_cast<char*>(&slice.d_o[row / kFragSide].plane[plane]) +
                     StoredFrag<P>::byte_of({row % kFragSide, column});
            });
    const int in_tokens = index * kSegmentFrags;
    copy_whole<kLoaderThreads>(slice.x, first_of(params_.d_residuals) + in_tokens, token_bytes);
    copy_whole<kLoaderThreads>(slice.e, first_of(params_.saved.residuals) + in_tokens, token_bytes);
    if (key != kNoKeys) {
      const int in_keys = key / kFragSide + index * key_frags;
      const int bytes = (key_frags - key / kFragSide) * kFragBytes;
      copy_whole<kLoaderThreads>(slice.states[0], first_of(params_.saved.states) + in_keys, bytes);
      copy_whole<kLoaderThreads>(slice.states[1], first_of(params_.d_states) + in_keys, bytes);
    } else if (index == params_.d_states.rows - 1) {
      copy_whole<kLoaderThreads>(slice.gates, &params_.gates_of<P>(task.segment, head),
                                 sizeof(slice.gates));
    }
  }

  __device__ __forceinline__ void load(KeyTile<P>& tile, const SegmentTask& task,
                                       const Operand& operand, int key) const {
    OperandRows(operand, task.span, task.key_head)
        .copy<P, kSegment, kKeyTile, kLoaderThreads>(
            0, key, loader(), [&](int plane, int row, int column) {
              return &tile.plane[plane][row][KeyTile<P>::piece_of(row, column)];
            });
  }

  __device__ __forceinline__ void feed_slices(const SegmentTask& task, int head, int key) {
#pragma unroll 1
    for (int i = 0; i < params_.d_states.rows; ++i)
      push([&](SegmentBuffer<P>& buffer) { load(buffer.slice, task, head, key, i); });
  }

  __device__ __forceinline__ void feed_all_tiles(const SegmentTask& task) {
#pragma unroll 1
    for (int key = 0; key < p_.key_dim; key += kKeyTile)
      feed_tiles(task, key, params_.q, params_.k);
  }

  __device__ __forceinline__ void feed_tiles(const SegmentTask& task, int key, const Operand& first,
                                             const Operand& second) {
#pragma unroll 1
    for (int i = 0; i < 2; ++i)
      push(
          [&](SegmentBuffer<P>& buffer) { load(buffer.tile, task, i == 0 ? first : second, key); });
  }

  const BackwardParams& params_;
  const RuleProblem& p_;
  Buffers& buffers_;
  uint32_t count_ = 0;
};

}  // namespace gdn::cuda::portable
