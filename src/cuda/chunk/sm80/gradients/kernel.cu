// The gradients of a segment: dQ, dK, dbeta and the terms of dg. Once the scans have left E and X,
// segments are independent and need no inverse. docs/algorithm.md derives the equations. With c the
// running sum of the gate in a segment, G_ij = exp(c_i - c_j), `*` the elementwise product, r and p
// the factors of the L2 norm, S the state before the segment and dS' the gradient after it:
//
//   F  = strict_lower(scale p dO E^T beta r * G)       q1 = scale p exp(c) dO S^T
//   H  = strict_lower(-beta r X E^T beta r * G)        k1 = beta r exp(c_last - c) E dS'^T
//   f  = scale p beta r row_sums(dO * E)               k2 = -beta r exp(c) X S^T
//
//   dQ = q1 + F K + f K      dK = k1 + k2 + H K + H^T K + F^T Q + f Q      dbeta = row_sums(X * E)
//
// f is the diagonal that F leaves out, so that F + H^T fits one square matrix.
//
// Token t's gate scales every path that starts before t and ends at t or later. This kernel leaves
// the paths in GateTerms, by where they start and end, and gate_sums.cu adds them up:
//
//   through = exp(c_last) sum(S * dS')          from S to S'
//   later   = row_sums(Q * q1 + K * k2)         from S to a token
//   earlier = row_sums(K * k1)                  from a token to S'
//   pairs   : W = F * Q K^T + H * K K^T         from token j to token i; see pair_sums.cuh
//
// Only terms that hold a token's decay enter its sum, which is therefore accurate however strong
// the gate is. W is never rounded to an operand, because on parallel keys its terms cancel.
//
//   barrier    arrives and waits   guards
//   kBarrier   all twelve warps    the next buffer is filled, and the one before it is free
//
// The same meetings separate the writes of F + H^T in shared memory from its reads.
//
// A thread block takes one segment and key head at a time:
//
//   warps    role
//   0 - 7    16 tokens each. They form Q K^T and K K^T. Then, for each value head, a pass over the
//            value columns forms F + H^T, and one more for every 64 key columns forms dQ and dK.
//   8 - 11   load the operands into a ring of buffers; see loader.cuh
//
// The Gram products and the sums of dQ and dK over value heads do not fit in registers. They wait
// in the workspace's *stash*, where each thread has a place of its own.
#define GDN_RECOMPUTE_LANE

#include <algorithm>

#include "cuda/chunk/sm80/gradients/loader.cuh"
#include "cuda/chunk/sm80/gradients/pair_sums.cuh"
#include "cuda/primitives/forget.cuh"

namespace gdn::cuda::portable {
namespace {

using Tile = Frag16[kKeyTileFrags];

// A warp holds its row of fragments of a lower triangular matrix up to the diagonal, then its row
// of an upper triangular one from the diagonal on. So every warp has 8 + 1 fragments: number n is
// in column n of the first matrix if n <= the warp's row, and otherwise in column n - 1 of the
// second.
constexpr int kPairFrags = kSegmentFrags + 1;

// N fragments that each warp puts aside in the workspace.
template <int N>
struct Stash {
  float4 half[N][2][kGradientThreads];

  __device__ __forceinline__ void store(const Frag16 (&frags)[N]) {
#pragma unroll
    for (int i = 0; i < 2 * N; ++i) {
      const float* x = frags[i / 2].x + i % 2 * 4;
      half[i / 2][i % 2][threadIdx.x] = {x[0], x[1], x[2], x[3]};
    }
  }

  __device__ __forceinline__ Frag16 operator[](int n) const {
    const float4 a = half[n][0][threadIdx.x];
    const float4 b = half[n][1][threadIdx.x];
    return {{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}};
  }
};

// A thread block's stash is Grams, then a PartialTile of dQ and one of dK for each key tile, which
// hold the sums over the value heads so far.
using Grams = Stash<kPairFrags>;
using PartialTile = Stash<kKeyTileFrags>;

GDN_HOST_DEVICE size_t stash_bytes_of_block(const RuleProblem& p) {
  return sizeof(Grams) + sizeof(PartialTile) * 2 * ceil_div(p.key_dim, kKeyTile);
}

// The dot products of 16 pairs of rows, each still spread over four lanes.
struct RowDots {
  float at[2] = {};

  template <class P>
  __device__ __forceinline__ void add(const Tile& tile, const Left<P> (&rows)[kKeyTileFrags]) {
#pragma unroll
    for (int n = 0; n < kKeyTileFrags; ++n) {
      const Frag16 other = to_frag(rows[n]);
#pragma unroll
      for (int e = 0; e < 8; ++e) at[e / 2 % 2] += tile[n].x[e] * other.x[e];
    }
  }

  __device__ __forceinline__ AlongRows<float> total() const {
    return {sum_along_row(at[0]), sum_along_row(at[1])};
  }
};

// tile += factor rows
template <class P>
__device__ __forceinline__ void add_rows(Tile& tile, const AlongRows<float>& factor,
                                         const Left<P> (&rows)[kKeyTileFrags]) {
#pragma unroll
  for (int n = 0; n < kKeyTileFrags; ++n) {
    const Frag16 other = to_frag(rows[n]);
    tile[n] = make_frag([&](int e) { return tile[n].x[e] + factor[e] * other.x[e]; });
  }
}

template <class Frags>
__device__ __forceinline__ void add_tile(Tile& tile, const Frags& frags) {
#pragma unroll
  for (int n = 0; n < kKeyTileFrags; ++n) {
    const Frag16 other = frags[n];
    tile[n] = make_frag([&](int e) { return tile[n].x[e] + other.x[e]; });
  }
}

template <class P>
__device__ __forceinline__ Left<P> either(bool first, const Left<P>& a, const Left<P>& b) {
  Left<P> chosen;
#pragma unroll
  for (int i = 0; i < 4 * P::kPlanes; ++i) {
    chosen.plane[i / 4][i % 4] = first ? a.plane[i / 4][i % 4] : b.plane[i / 4][i % 4];
  }
  return chosen;
}

// Keeps the part of an operand that is strictly below its diagonal, or strictly above it.
template <bool kBelow, class P>
__device__ __forceinline__ Left<P> strict_triangle(Left<P> frag) {
  const auto kept = [](int e) { return kBelow ? below_diagonal(e) : above_diagonal(e); };
#pragma unroll
  for (int i = 0; i < 4 * P::kPlanes; ++i) {
    const int e = i % 4 * 2;
    frag.plane[i / 4][i % 4] &= (kept(e) ? 0xffffU : 0) | (kept(e + 1) ? 0xffff0000U : 0);
  }
  return frag;
}

template <class P>
class SegmentGradients {
  using Rows = Left<P>[kKeyTileFrags];
  using Sum = GateSum<P>;
  using Stream = SegmentStream<P>;

  // What a warp has no registers for: its task, and its tokens' factors for one value head.
  struct Notes {
    SegmentTask task;
    int head;
    float of_q1[kFragSide], of_k1[kFragSide], of_k2[kFragSide];
    float decay;
    float radial[2][kFragSide];  // row_sums(dQ * Q) and row_sums(dK * K), for the L2 norm
  };

  // Its sums for that head; see GateTerms.
  struct Paths {
    RowDots later, earlier;
    float through = 0;
  };

  enum Side { kQueries, kKeys };

 public:
  struct Shared {
    StoredFrag<P> pairs[kSegmentFrags][kSegmentFrags];  // F + H^T
    typename Stream::Buffers buffers;
    Notes notes[kSegmentFrags];
  };
  static_assert(sizeof(Shared) <= kSharedMemoryLimit);

  // Warps w and w + 4 share a tensor core, so one takes early tokens and the other late ones.
  __device__ __forceinline__ SegmentGradients(const BackwardParams& params, int warp)
      : params_(params),
        p_(params.problem.forward),
        shared_(shared_storage<Shared>()),
        stream_(params, shared_.buffers),
        own_(warp < 4 ? warp : kSegmentFrags + 3 - warp) {}

  __device__ __forceinline__ void run(const SegmentTask& given) {
    __syncwarp();
    if (lane_id() == 0) notes().task = given;
    notes().radial[lane_id() / kFragSide][lane_id() % kFragSide] = 0;
    __syncwarp();
    form_grams();
    const int members = p_.value_heads / p_.key_heads;
#pragma unroll 1
    for (int member = 0; member < members; ++member) {
      if (lane_id() == 0) notes().head = p_.value_head_of(task().key_head, member);
      __syncwarp();
      const AlongRows<float> f = form_pairs();
      Paths paths;
#pragma unroll 1
      for (int key = 0; key < p_.key_dim; key += kKeyTile) {
        Tile d_q = {};
        Tile d_k = {};
        Rows q, k;
        form_tile(key, f, paths, d_q, d_k, q, k);
        const auto finish = [&](Side side, Tile& sum, const Rows& rows) {
          const bool whole = member == members - 1;
          if (member > 0) add_tile(sum, partial(side, key));
          if (whole && !p_.normalize_qk) return store(side, key, sum);
          if (whole) add_radial(side, sum, rows);
          partial(side, key).store(sum);
        };
        finish(kQueries, d_q, q);
        finish(kKeys, d_k, k);
      }
      GateTerms& terms = gate_terms();
      paths.later.total().store(terms.later + own_ * kFragSide);
      paths.earlier.total().store(terms.earlier + own_ * kFragSide);
      const float through = notes().decay * warp_sum(paths.through);
      if (lane_id() == 0) terms.through[own_] = through;
      __syncwarp();
    }
    if (p_.normalize_qk) project();
  }

 private:
  __device__ __forceinline__ Notes& notes() const { return shared_.notes[own_]; }
  __device__ __forceinline__ const SegmentTask& task() const { return notes().task; }
  __device__ __forceinline__ GateTerms& gate_terms() const {
    return params_.gate_terms[params_.entry(task().segment, notes().head)];
  }

  __device__ __forceinline__ Grams& grams() const {
    int block = blockIdx.x;
    forget(block);
    return *reinterpret_cast<Grams*>(params_.stash + block * stash_bytes_of_block(p_));
  }
  __device__ __forceinline__ PartialTile& partial(Side side, uint32_t key) const {
    return reinterpret_cast<PartialTile*>(&grams() + 1)[2 * (key / kKeyTile) + side];
  }

  // Q K^T below the diagonal and K K^T above it.
  __device__ __forceinline__ void form_grams() {
    Frag16 products[kPairFrags] = {};
#pragma unroll 1
    for (int key = 0; key < p_.key_dim; key += kKeyTile) {
      Rows q;
      load_own(q, stream_.tile(task(), params_.q, key));
      const KeyTile<P>& keys = stream_.tile(task(), params_.k, key);
#pragma unroll
      for (int column = 0; column < kKeyTileFrags; ++column) {
        const Left<P> k = keys.left(own_, column);
#pragma unroll
        for (int n = 0; n < kPairFrags; ++n) {
          const bool lower = n <= own_;
          multiply_add(products[n], either(lower, q[column], k),
                       transposed(keys.left(lower ? n : n - 1, column)));
        }
      }
    }
    grams().store(products);
  }

  // Stores this warp's row of fragments of F + H^T, its share of W's sums, dbeta and its factors.
  // Returns f.
  __device__ __forceinline__ AlongRows<float> form_pairs() {
    forget(own_);
    Frag16 products[kPairFrags] = {};  // dO E^T below the diagonal and E X^T above it
    const ValueSlice<P>* slice = nullptr;
#pragma unroll 1
    for (int value = 0; value < p_.value_dim; value += kFragSide) {
      slice = &stream_.slice(task(), notes().head, Stream::kNoKeys, value / kFragSide);
      const Left<P> d_o = slice->d_o[own_].left();
      const Left<P> e = slice->e[own_].left_transposed();
#pragma unroll
      for (int n = 0; n < kPairFrags; ++n) {
        const bool lower = n <= own_;
        const Left<P> left = either(lower, d_o, e);
        const Right<P> right = (lower ? slice->e + n : slice->x + (n - 1))->right();
        // Dropping low x low would be as coarse as rounding W.
        if constexpr (P::kPlanes == 2) multiply_add_planes(products[n], left, 1, right, 1);
        multiply_add(products[n], left, right);
      }
    }

    const SegmentGates<P>& gates = slice->gates;
    const AlongRows<Sum> sum(gates.sum + own_ * kFragSide);
    const AlongRows<float> gain(gates.gain + own_ * kFragSide);
    const auto erase = gain * AlongRows(-1.F, -1.F);
    const auto query =
        AlongRows<float>(gates.query_norm + own_ * kFragSide) * AlongRows(p_.scale, p_.scale);
    AlongRows<float> f(0, 0);
    Frag16 before{};
    GateTerms& terms = gate_terms();
    const Grams& stashed = grams();
    PairSums pair_sums(terms.pairs[own_], own_);
#pragma unroll
    for (int n = 0; n < kPairFrags; ++n) {
      const bool lower = n <= own_;
      const int j = lower ? n : n - 1;
      const AlongColumns<Sum> other_sum(gates.sum + j * kFragSide);
      const AlongColumns<float> other_gain(gates.gain + j * kFragSide);
      const float sign = lower ? 1.0F : -1.0F;
      Frag16 frag = make_frag([&](int e) {
        const float decay = fast_exp2(sign * static_cast<float>(sum[e] - other_sum[e]));
        return products[n].x[e] * (lower ? query[e] : erase[e]) * other_gain[e] * decay;
      });
      const Frag16 gram = stashed[n];
      pair_sums.add(make_frag([&](int e) { return frag.x[e] * gram.x[e]; }), j, lower);
      if (n == own_) f = diagonal_of(frag);
      if (n == own_ + 1) {
        diagonal_of(products[n]).store(terms.d_beta + own_ * kFragSide);
        frag = make_frag([&](int e) { return below_diagonal(e) ? before.x[e] : frag.x[e]; });
      }
      if (n != own_) shared_.pairs[own_][j].store(frag);
      before = frag;
    }
    pair_sums.finish();

    const auto decay = [](Sum log2) { return fast_exp2(static_cast<float>(log2)); };
    const AlongRows<float> from_start(decay(sum.at[0] + gates.total),
                                      decay(sum.at[1] + gates.total));
    const AlongRows<float> to_end(decay(-sum.at[0]), decay(-sum.at[1]));
    (query * from_start).store(notes().of_q1);
    (gain * to_end).store(notes().of_k1);
    (erase * from_start).store(notes().of_k2);
    if (lane_id() == 0) notes().decay = decay(gates.total);
    return f;
  }

  // This thread's share of sum(S * dS') in a slice.
  __device__ __forceinline__ static float state_product(const ValueSlice<P>& slice) {
    constexpr int kInFrag = kGradientThreads / kKeyTileFrags;
    Floats<4> parts[2] = {};
#pragma unroll
    for (int i = 0; i < 2 * P::kPlanes; ++i) {
      const PackedFrag& fragment = slice.states[i % 2][threadIdx.x / kInFrag].plane[i / 2];
      const uint2 bits = reinterpret_cast<const uint2*>(&fragment)[threadIdx.x % kInFrag];
      const float2 first = unpack<__nv_bfloat16>(bits.x);
      const float2 second = unpack<__nv_bfloat16>(bits.y);
      const float values[] = {first.x, first.y, second.x, second.y};
#pragma unroll
      for (int e = 0; e < 4; ++e)
        parts[i % 2].at[e] = i < 2 ? values[e] : parts[i % 2].at[e] + values[e];
    }
    float sum = 0;
#pragma unroll
    for (int e = 0; e < 4; ++e) sum += parts[0].at[e] * parts[1].at[e];
    return sum;
  }

  __device__ __forceinline__ void load_own(Rows& rows, const KeyTile<P>& tile) const {
#pragma unroll
    for (int n = 0; n < kKeyTileFrags; ++n) rows[n] = tile.left(own_, n);
  }

  // sum += this warp's rows of the product F^T `tile` if kOfF, and otherwise of H^T `tile`.
  template <bool kOfF>
  __device__ __forceinline__ void add_from_later_tokens(Tile& sum, const KeyTile<P>& tile) const {
#pragma unroll 1
    for (int j = own_; j < kSegmentFrags; ++j) {
      Left<P> weights =
          kOfF ? shared_.pairs[j][own_].left_transposed() : shared_.pairs[own_][j].left();
      if (j == own_) weights = strict_triangle<false>(weights);
#pragma unroll
      for (int n = 0; n < kKeyTileFrags; ++n) multiply_add(sum[n], weights, tile.right(j, n));
    }
  }

  // Forms one value head's part of 64 columns of dQ and dK, which must come as zero. Also leaves
  // the warp's rows of the same columns of Q and K in `q` and `k`.
  __device__ __forceinline__ void form_tile(int key, const AlongRows<float>& f, Paths& paths,
                                            Tile& d_q, Tile& d_k, Rows& q, Rows& k) {
    Tile part = {};  // k2, and later F K + f K, which must stay out of `paths.later`
#pragma unroll 1
    for (int value = 0; value < p_.value_dim; value += kFragSide) {
      const ValueSlice<P>& slice = stream_.slice(task(), notes().head, key, value / kFragSide);
      const Left<P> d_o = slice.d_o[own_].left();
      const Left<P> x = slice.x[own_].left_transposed();
      const Left<P> e = slice.e[own_].left_transposed();
#pragma unroll
      for (int n = 0; n < kKeyTileFrags; ++n) {
        const Right<P> state = slice.states[0][n].right();
        multiply_add(d_q[n], d_o, state);
        multiply_add(part[n], x, state);
        multiply_add(d_k[n], e, slice.states[1][n].right());
      }
      paths.through += state_product(slice);
    }
#pragma unroll
    for (int n = 0; n < kKeyTileFrags; ++n) {
      d_q[n] = scaled_rows(d_q[n], AlongRows<float>(notes().of_q1));
      part[n] = scaled_rows(part[n], AlongRows<float>(notes().of_k2));
      d_k[n] = scaled_rows(d_k[n], AlongRows<float>(notes().of_k1));
    }

    const KeyTile<P>& keys = stream_.tile(task(), params_.k, key);
    load_own(k, keys);
    paths.earlier.add(d_k, k);
    paths.later.add(part, k);
    add_tile(d_k, part);
#pragma unroll
    for (int n = 0; n < kKeyTileFrags; ++n) part[n] = scaled_rows(to_frag(k[n]), f);
#pragma unroll 1
    for (int j = 0; j <= own_; ++j) {
      Left<P> of_f = shared_.pairs[own_][j].left();
      Left<P> of_h = shared_.pairs[j][own_].left_transposed();
      if (j == own_) {
        of_f = strict_triangle<true>(of_f);
        of_h = strict_triangle<true>(of_h);
      }
#pragma unroll
      for (int n = 0; n < kKeyTileFrags; ++n) {
        const Right<P> right = keys.right(j, n);
        multiply_add(part[n], of_f, right);
        multiply_add(d_k[n], of_h, right);
      }
    }
    add_from_later_tokens<false>(d_k, keys);

    const KeyTile<P>& queries = stream_.tile(task(), params_.q, key);
    add_from_later_tokens<true>(d_k, queries);
    load_own(q, queries);
    paths.later.add(d_q, q);
    add_tile(d_q, part);
    add_rows(d_k, f, q);
  }

  __device__ __forceinline__ void add_radial(Side side, const Tile& sum, const Rows& rows) const {
    RowDots dots;
    dots.add(sum, rows);
    const AlongRows<float> part = dots.total();
    if (column_of(0) != 0) return;
    notes().radial[side][row_of(0)] += part.at[0];
    notes().radial[side][row_of(2)] += part.at[1];
  }

  // The L2 norm's own gradient: for a row x with factor r, dx -= r^2 (x dx^T) x.
  __device__ __forceinline__ void project() {
    const auto& gates = params_.gates_of<P>(task().segment, notes().head);
    const auto factor_of = [&](Side side, const float* norms) {
      const AlongRows<float> norm(norms + own_ * kFragSide);
      return AlongRows<float>(notes().radial[side]) * norm * norm * AlongRows(-1.F, -1.F);
    };
    const auto of_keys = factor_of(kKeys, gates.key_norm);
    const auto of_queries = factor_of(kQueries, gates.query_norm);
#pragma unroll 1
    for (int i = 0; i < 2 * ceil_div(p_.key_dim, kKeyTile); ++i) {
      const bool is_key = i % 2 == 1;
      const Side side = is_key ? kKeys : kQueries;
      const int key = i / 2 * kKeyTile;
      Tile sum = {};
      add_tile(sum, partial(side, key));
      Rows rows;
      load_own(rows, stream_.tile(task(), is_key ? params_.k : params_.q, key));
      add_rows(
          sum,
          {is_key ? of_keys.at[0] : of_queries.at[0], is_key ? of_keys.at[1] : of_queries.at[1]},
          rows);
      store(side, key, sum);
    }
  }

  __device__ __forceinline__ void store(Side side, int key, const Tile& sum) const {
    const Output& output = side == kKeys ? params_.d_k : params_.d_q;
    output.with_rows<P>(task().span, task().key_head, p_.key_dim, [&](const auto& rows) {
      store_frags(sum, rows.from(own_ * kFragSide, key));
    });
  }

  const BackwardParams& params_;
  const RuleProblem& p_;
  Shared& shared_;
  Stream stream_;
  int own_;  // this warp's row of fragments: tokens 16 own_ to 16 own_ + 15
};

template <class P>
__global__ void __launch_bounds__(SegmentStream<P>::kThreads, 1)
    segment_gradients_kernel(const __grid_constant__ BackwardParams params) {
  using Gradients = SegmentGradients<P>;
  if (const int warp = warp_id(); warp < kSegmentFrags) {
    Gradients gradients(params, warp);
    for_each_task(params.problem.forward, [&](const SegmentTask& task) { gradients.run(task); });
  } else if constexpr (SegmentStream<P>::kThreads > kGradientThreads) {
    SegmentStream<P>(params, shared_storage<typename Gradients::Shared>().buffers).feed();
  }
}

template <class P>
void start_gradients(const BackwardParams& params, const Launch& launch) {
  const int blocks = std::min(most_blocks(params.problem.forward), multiprocessors(launch.device));
  start<segment_gradients_kernel<P>>(
      {blocks, SegmentStream<P>::kThreads, sizeof(typename SegmentGradients<P>::Shared)}, launch,
      params);
}

}  // namespace

size_t stash_bytes(const RuleProblem& p) { return stash_bytes_of_block(p) * most_blocks(p); }

void start_segment_gradients(const BackwardParams& params, const Launch& launch) {
  params.split ? start_gradients<Bf16x2>(params, launch)
               : start_gradients<BFloat16>(params, launch);
}

}  // namespace gdn::cuda::portable
