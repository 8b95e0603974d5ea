// A state warp's 16 columns of V, O or their gradients, one chunk at a time, transposed.
#pragma once

#include "cuda/chunk/sm80/channel/pieces.cuh"
#include "cuda/chunk/sm80/schedule/tasks.cuh"
#include "cuda/chunk/sm80/transfer.cuh"

namespace gdn::cuda::portable {

template <class P>
class ValueReader {
 public:
  // Tokens from `length` on are zero.
  __device__ __forceinline__ ValueReader(const PieceSource& source, const Span& span, int length,
                                         int head, int first_value)
      : source_(source),
        length_(length),
        columns_(source.columns - first_value - (in_pairs() ? column_of(0) : row_of(0))),
        first_(source.address(span, head, 0) + (source.columns - columns_) * source.column_bytes) {}

  // Starts loading the chunk at `token`, and asks L2 for the one that is `ahead` tokens further on.
  __device__ __forceinline__ void load(int token, int ahead) {
    const auto exists = [&](uint32_t row, int column) {
      return (row < length_) & (column < columns_);
    };
    if (in_pairs()) {
      const int row = token + row_of(0), step = static_cast<int>(source_.row_bytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        uint32_t pair[1] = {};
        load_if(pair, stepped(first_, row + i / 2 * 8, step) + i % 2 * 16,
                exists(row + i / 2 * 8, i % 2 * 8));
        bits_[i] = pair[0];
      }
    } else {
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int row = token + column_of(e), column = (e & 2) * 4;
        bits_[e] = load_bits_if(first_ + row * source_.row_bytes + column * source_.column_bytes,
                                source_.view.dtype, exists(row, column));
      }
    }
    if (const int row = token + ahead + lane_id() / 2; exists(row, 0))
      prefetch_to_l2(first_ + row * source_.row_bytes);
  }

  // Waits for load().
  __device__ __forceinline__ Frag16 take() const {
    const DType dtype = source_.view.dtype;
    if (!in_pairs()) return make_frag([&](int e) { return widen(bits_[e], dtype); });
    Left<BFloat16> frag;
#pragma unroll
    for (int i = 0; i < 4; ++i) frag.plane[0][i] = transpose_matrix(bits_[i]);
    if (dtype == DType::kBFloat16) return to_frag(frag);
    const auto& [words] = frag.plane;
    return to_frag(Left<Float16>{{{words[0], words[1], words[2], words[3]}}});
  }

 private:
  __device__ __forceinline__ bool in_pairs() const {
    return P::kPlanes == 1 && source_.whole && source_.element_bytes == 2;
  }

  const PieceSource& source_;
  const uint32_t length_;
  const int columns_;  // from this lane's first
  char* const first_;
  uint32_t bits_[8] = {};
};

template <class P>
class ValueWriter {
 public:
  __device__ __forceinline__ ValueWriter(const Output& output, const Task& task, int first_value,
                                         int columns)
      : output_(output),
        length_(task.span.length),
        columns_(columns - first_value),
        first_(element_address(output.view, output.view.offset(task.span.batch, task.span.begin,
                                                               task.head, first_value))) {}

  __device__ __forceinline__ void store(Frag16 frag, int token) const {
    View<4> view = output_.view;
    view.data = first_;
    if (!output_.vectorizable) {
      const auto target = GlobalMatrix<AnyLayout>(view, 0, length_, columns_).from(token);
#pragma unroll 1
      for (int e = 0; e < 8; ++e) {
        target.store(column_of(e), row_of(e), Floats<1>{{frag.x[0]}});
        frag = make_frag([&](int i) { return frag.x[(i + 1) % 8]; });
      }
      return;
    }
    const auto store_as = [&]<class Stored>(Stored) {
      const Frag16 frags[] = {frag};
      store_transposed(frags, GlobalMatrix<Stored>(view, 0, length_, columns_).from(token));
    };
    if constexpr (P::kPlanes == 2) {
      store_as(float{});
    } else {
      view.dtype == DType::kFloat16 ? store_as(__half{}) : store_as(__nv_bfloat16{});
    }
  }

 private:
  const Output& output_;
  const int length_;
  const int columns_;
  char* const first_;
};

}  // namespace gdn::cuda::portable
