// Validated calls, as every back end takes them. They are plain, so kernels take them by value.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define GDN_HOST_DEVICE __host__ __device__
#else
#define GDN_HOST_DEVICE
#endif

namespace gdn {

inline constexpr int kChunk = 64;
inline constexpr float kNormEpsilon = 1e-6F;
inline constexpr float kSoftplusLinearAbove = 20.0F;
// Gates are raised to this, whose exponential is below every normal float32. A reset gate (-1e8,
// -inf) then still resets, and does not swallow the gates after it in a running sum.
inline constexpr float kLowestGate = -100.0F;

// These limits let a token index, and a count of thread blocks, fit 32 bits.
inline constexpr int64_t kMaxTokens = int64_t{1} << 30;     // B T
inline constexpr int64_t kMaxHeadUnits = int64_t{1} << 25;  // N HV, and B C HV
inline constexpr int kMaxHeads = 4096;
inline constexpr int64_t kMaxSlots = INT32_MAX;

enum class DType : int32_t { kFloat32 = 1, kBFloat16, kFloat16, kInt32, kInt64, kUInt8 };

GDN_HOST_DEVICE constexpr int size_of(DType dtype) {
  if (dtype == DType::kBFloat16 || dtype == DType::kFloat16) return 2;
  if (dtype == DType::kUInt8) return 1;
  return dtype == DType::kInt64 ? 8 : 4;
}

template <class Int>
GDN_HOST_DEVICE constexpr Int ceil_div(Int count, int step) {
  return (count + step - 1) / step;
}

// A tensor whose shape the problem holds. Strides count elements and may be zero or negative; the
// stride of an axis of length one is zero, except the last axis's, which is one.
template <int Rank>
struct View {
  void* data = nullptr;
  DType dtype = DType::kFloat32;
  int64_t stride[Rank] = {};

  GDN_HOST_DEVICE bool present() const { return data != nullptr; }

  // The element offset of an index; axes left out are zero.
  template <class... Index>
  GDN_HOST_DEVICE int64_t offset(Index... index) const {
    static_assert(sizeof...(Index) <= Rank);
    int axis = 0;
    int64_t sum = 0;
    ((sum += static_cast<int64_t>(index) * stride[axis++]), ...);
    return sum;
  }
};

// An element of an integer tensor. Call it, and all that uses it, where the tensor lives.
template <int Rank, class... Index>
GDN_HOST_DEVICE int64_t integer_at(const View<Rank>& view, Index... index) {
  const int64_t at = view.offset(index...);
  if (view.dtype == DType::kInt32) return static_cast<const int32_t*>(view.data)[at];
  if (view.dtype == DType::kInt64) return static_cast<const int64_t*>(view.data)[at];
  return static_cast<const uint8_t*>(view.data)[at];
}

inline constexpr int kNoSlot = -1;   // padding
inline constexpr int kBadSlot = -2;  // impossible; validation keeps it from the CPU

// Which rows of initial_state and final_state a sequence uses. Each view is optional.
struct StateSlots {
  View<2> read;  // [sequence, column]; the column is zero without `accepted`
  View<1> accepted;
  View<1> has_initial_state;
  View<1> write;
  View<2> checkpoints;  // [sequence, m]: for the state after (m + 1) checkpoint_interval tokens
  View<1> checkpoint_offsets;  // each sequence's own interval, for a table of one column
  int read_columns = 1;
  int checkpoint_columns = 0;   // times the interval, at most the problem's tokens
  int checkpoint_interval = 0;  // beside checkpoint_offsets, what each must be a multiple of
  int initial_rows = 0;         // the lengths of the states' first axes, pooled or not
  int final_rows = 0;
  int checkpoint_rows = 0;
  int padding = kNoSlot;
  bool in_place = false;  // initial_state and final_state are one tensor, pooled or not

  bool checkpoints_apart = false;   // checkpoint_state is not final_state
  bool keeps_skipped_rows = false;  // outputs that no sequence computes are left as they are

  GDN_HOST_DEVICE int checked(int64_t slot, int rows) const {
    return slot < 0 || slot >= rows || slot == padding ? kNoSlot : static_cast<int>(slot);
  }

  GDN_HOST_DEVICE bool is_past(int64_t slot, int rows) const {
    return slot >= rows && slot != padding;
  }

  // kNoSlot skips the sequence: its outputs are zero and it writes no state. An accepted count that
  // names no column is impossible, unless the first column is padding.
  GDN_HOST_DEVICE int read_slot(int sequence) const {
    if (!read.present()) return sequence;
    if (read_columns == 0) return kBadSlot;
    const int64_t count = accepted.present() ? integer_at(accepted, sequence) : 1;
    const bool names_column = count >= 1 && count <= read_columns;
    const int64_t slot = integer_at(read, sequence, names_column ? count - 1 : 0);
    if (slot < 0 || slot == padding) return kNoSlot;
    return names_column && slot < initial_rows ? static_cast<int>(slot) : kBadSlot;
  }

  // If not, the sequence starts from zero, whatever initial_state holds.
  GDN_HOST_DEVICE bool reads_state(int sequence) const {
    return !has_initial_state.present() || integer_at(has_initial_state, sequence) != 0;
  }

  // For a call with a final_state, and a sequence that is not skipped.
  GDN_HOST_DEVICE int write_slot(int sequence) const {
    if (write.present()) return checked(integer_at(write, sequence), final_rows);
    return checkpoints.present() && !checkpoints_apart ? kNoSlot : sequence;
  }

  GDN_HOST_DEVICE int checkpoint_slot(int sequence, int column) const {
    if (column >= checkpoint_columns) return kNoSlot;
    return checked(integer_at(checkpoints, sequence, column), checkpoint_rows);
  }

  // The tokens between a sequence's checkpoints; more than any sequence has if it wants none.
  GDN_HOST_DEVICE int interval_of(int sequence) const {
    if (!checkpoint_offsets.present()) return checkpoint_interval;
    const int64_t offset = integer_at(checkpoint_offsets, sequence);
    const bool usable = offset > 0 && offset <= kMaxTokens && is_aligned(offset);
    return static_cast<int>(usable ? offset : kMaxTokens + kChunk);
  }

  GDN_HOST_DEVICE bool has_bad_checkpoint_offset(int sequence, int length) const {
    if (!checkpoint_offsets.present()) return false;
    const int64_t offset = integer_at(checkpoint_offsets, sequence);
    return offset > length || (offset > 0 && !is_aligned(offset));
  }

  GDN_HOST_DEVICE bool is_aligned(int64_t offset) const {
    return (offset & (checkpoint_interval - 1)) == 0;
  }
};

struct RuleProblem {
  int batch = 0;
  int tokens = 0;  // in each batch row
  int sequences = 0;
  int key_heads = 0;
  int value_heads = 0;
  int key_dim = 0;
  int value_dim = 0;

  View<4> q, k, v, o;                  // [batch, token, head, column]
  View<3> g, beta;                     // [batch, token, value head]; g is optional
  View<4> initial_state, final_state;  // [slot, value head, key, value] in both layouts
  View<4> checkpoint_state;            // final_state, unless the checkpoints go apart
  View<1> cu_seqlens, a_log, dt_bias;
  StateSlots slots;
  void* saved = nullptr;  // optional, and never with slots; see saved_layout.hpp

  float scale = 1;
  bool normalize_qk = false;
  bool beta_sigmoid = false;
  float beta_factor = 1;  // multiplies the sigmoid
  bool tiled_heads = false;
  bool batch_invariant = false;

  // Whether a schedule can take every sequence to have `tokens` tokens, without reading offsets.
  bool knows_lengths() const { return !cu_seqlens.present() || sequences <= 1; }

  GDN_HOST_DEVICE int key_head_of(int value_head) const {
    return tiled_heads ? value_head % key_heads : value_head / (value_heads / key_heads);
  }

  // The value heads that read a key head are *siblings*, numbered from zero.
  GDN_HOST_DEVICE int value_head_of(int key_head, int sibling) const {
    return tiled_heads ? sibling * key_heads + key_head
                       : key_head * (value_heads / key_heads) + sibling;
  }
};

// Each gradient is laid out like its tensor, whatever the caller's state layout.
struct BackwardProblem {
  RuleProblem forward;         // without o, final_state or slots
  View<4> d_o, d_final_state;  // optional
  View<4> d_q, d_k, d_v;
  View<3> d_beta;
  View<3> d_g;  // this and the rest are optional
  View<4> d_initial_state;
  View<1> d_a_log, d_dt_bias;
};

// The tree of each sequence's drafts. Without a table, the tokens are a chain.
struct Parents {
  View<2> table;  // [sequence, token]
  int columns = 0;

  GDN_HOST_DEVICE bool present() const { return table.present(); }

  // The token that this one continues from; -1 for the initial state.
  GDN_HOST_DEVICE int of(int sequence, int token) const {
    if (token >= columns) return token - 1;
    const int64_t parent = integer_at(table, sequence, token);
    return parent < 0 || parent >= token ? -1 : static_cast<int>(parent);
  }
};

struct RecurrentProblem {
  RuleProblem rule;    // rule.beta is optional
  View<4> gk, gv;      // [batch, token, value head, column]; optional
  View<4> value_beta;  // in place of rule.beta; optional
  Parents parents;
  bool state_v_first = false;  // the caller's flag, for kernels whose order of sums follows it
};

// The tokens of one sequence.
struct Span {
  int batch = 0;
  int begin = 0;
  int length = 0;

  GDN_HOST_DEVICE bool holds(int token) const { return token >= begin && token - begin < length; }
};

// cu_seqlens[index], clamped so that no offset leads out of bounds. Call it where the offsets live.
template <class Problem>
GDN_HOST_DEVICE int packed_offset(const Problem& p, int index) {
  const int64_t offset = integer_at(p.cu_seqlens, index);
  if (offset < 0) return 0;
  return offset > p.tokens ? p.tokens : static_cast<int>(offset);
}

template <class Problem>
GDN_HOST_DEVICE Span span_of(const Problem& p, int sequence) {
  if (!p.cu_seqlens.present()) return {sequence, 0, p.tokens};
  const int begin = packed_offset(p, sequence);
  const int end = packed_offset(p, sequence + 1);
  return {0, begin, end > begin ? end - begin : 0};
}

struct StageShape {
  int batch = 0;
  int tokens = 0;
  int heads = 0;
  int key_dim = 0;    // zero where a stage has no keys
  int value_dim = 0;  // likewise

  GDN_HOST_DEVICE int chunks() const { return ceil_div(tokens, kChunk); }
};

struct CumsumProblem {
  StageShape shape;
  View<3> g, g_sum;
};

struct WyMatrixProblem {
  StageShape shape;
  View<4> k, a;
  View<3> beta, g;
};

struct RecomputeWuProblem {
  StageShape shape;
  View<4> k, v, a, w, u;
  View<3> beta, g;
};

struct ChunkStateProblem {
  StageShape shape;
  View<4> k, w, u, v_new;
  View<5> h;
  View<3> g;
};

struct ChunkOutputProblem {
  StageShape shape;
  View<4> q, k, v_new, o;
  View<5> h;
  View<3> g;
  float scale = 1;
};

inline constexpr int kWorkspaceAlignment = 256;

}  // namespace gdn
