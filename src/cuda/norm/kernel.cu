// The gated RMSNorm and its gradients. With r = 1 / sqrt(mean x^2 + epsilon) and a = activation(z):
//
//   y = r x w a        u = dy w a        dx = r (u - r^2 x mean(u x))
//   dz = dy r x w slope(z)        d_weight = sum over rows of dy r x a
//
// A *team* of up to 32 lanes takes a row, and each lane one or two pieces of eight columns. A piece
// holds the same columns whether one vector load brings it or eight scalar ones, so a strided view
// gives the same bits as a dense tensor.
//
// Warps have one role, and the forward kernel has no barrier. The backward kernel has one, after
// which a thread block adds its teams' parts of d_weight into one row of partial sums.
#include <bit>

#include "cuda/backends.hpp"
#include "cuda/layer/vector_access.cuh"
#include "cuda/norm/few_rows.hpp"
#include "cuda/primitives/divisor.hpp"

namespace gdn::cuda::portable {
namespace {

constexpr int kThreads = 256;
constexpr int kColumns = 8;
constexpr int kMaxPieces = 2;    // that one lane takes from a row
constexpr int kForwardRows = 4;  // rows that a team loads at once, with vector loads
constexpr int kBackwardRows = 2;
constexpr int kForwardBlocks = 1 << 20;
// The backward pass runs one wave of thread blocks, and each leaves a row of partial sums.
constexpr int kBackwardBlocksPerMultiprocessor = 2;

struct Params {
  NormBackwardProblem problem;  // the forward pass has only `forward`
  Divisor heads, tokens;
  int team_shift;  // log2 of a team's lanes
  PartialSums sums;

  GDN_HOST_DEVICE int teams() const { return kThreads >> team_shift; }
};

struct Row {
  int batch, token, head;
  bool exists;
};

// A thread's columns, and their weights.
template <int kPieces>
class Lane {
 public:
  __device__ __forceinline__ explicit Lane(const Params& params) : params_(params) {
    const NormProblem& p = params.problem.forward;
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i) {
        const int at = column(piece) + i;
        weight[piece][i] = p.weight.present()
                               ? element_or_zero(p.weight, p.weight.offset(at), at < p.width)
                               : 1.0F;
      }
    }
  }

  __device__ __forceinline__ int team() const { return threadIdx.x >> params_.team_shift; }

  __device__ __forceinline__ int column(int piece) const {
    const int lane = threadIdx.x - (team() << params_.team_shift);
    return (piece * kWarpSize + lane) * kColumns;
  }

  // The team's i-th row, where the thread block's rows start at `first`.
  __device__ __forceinline__ Row row(int first, int i) const {
    const int index = first + i * params_.teams() + team();
    const auto [flat_token, head] = params_.heads.divide(index);
    const auto [batch, token] = params_.tokens.divide(flat_token);
    return {batch, token, head, index < params_.problem.forward.rows()};
  }

  template <class Piece>
  __device__ __forceinline__ void load(Piece (&pieces)[kPieces], const View<4>& view,
                                       const Row& row) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      pieces[piece].load(view, offset<Piece>(view, row, piece), count(view, row, piece));
    }
  }

  template <class Piece>
  __device__ __forceinline__ void store(const View<4>& view, const Row& row, int piece,
                                        const float (&values)[kColumns]) const {
    Piece::store(view, offset<Piece>(view, row, piece), count(view, row, piece), values);
  }

  __device__ __forceinline__ float row_mean(float sum) const {
#pragma unroll
    for (int shift = 0; shift < 5; ++shift) {
      const float other = __shfl_xor_sync(kAllLanes, sum, 1 << shift);
      if (shift < params_.team_shift) sum += other;
    }
    return __fdividef(sum, static_cast<float>(params_.problem.forward.width));
  }

  template <class Piece>
  __device__ __forceinline__ float inverse_rms(const Piece (&x)[kPieces]) const {
    const NormProblem& p = params_.problem.forward;
    float squares = 0;
#pragma unroll
    for (const Piece& piece : x) {
#pragma unroll
      for (int i = 0; i < kColumns; ++i)
        squares = fmaf(piece.at(i, p.x.dtype), piece.at(i, p.x.dtype), squares);
    }
    return rsqrtf(row_mean(squares) + p.epsilon);
  }

  float weight[kPieces][kColumns];

 private:
  template <class Piece>
  __device__ __forceinline__ int64_t offset(const View<4>& view, const Row& row, int piece) const {
    constexpr bool kGathered = std::is_same_v<Piece, GatheredPiece<kColumns>>;
    return view.offset(row.batch, row.token, row.head) +
           column(piece) * (kGathered ? view.stride[3] : 1);
  }

  __device__ __forceinline__ int count(const View<4>& view, const Row& row, int piece) const {
    return row.exists && view.present() ? params_.problem.forward.width - column(piece) : 0;
  }

  const Params& params_;
};

__device__ __forceinline__ Activated gate(Activation activation, float z) {
  float s = sigmoid(z);
  pin(s);
  const bool is_silu = activation == Activation::kSilu;
  const float value = activation == Activation::kNone ? 1.0F : s * (is_silu ? z : 1.0F);
  return {value, fmaf(value, 1.0F - s, is_silu ? s : 0.0F)};
}

template <class Piece, int kPieces, int kRows>
__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ Params params) {
  const NormProblem& p = params.problem.forward;
  const Lane<kPieces> lane(params);
  const int block_rows = kRows * params.teams();
#pragma unroll 1
  for (int first = blockIdx.x * block_rows; first < p.rows(); first += gridDim.x * block_rows) {
    Piece x[kRows][kPieces], z[kRows][kPieces];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      lane.load(x[r], p.x, lane.row(first, r));
      lane.load(z[r], p.z, lane.row(first, r));
    }
    keep_loads_above();
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const float scale = lane.inverse_rms(x[r]);
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        float y[kColumns];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          y[i] = x[r][piece].at(i, p.x.dtype) * scale * lane.weight[piece][i] *
                 gate(p.activation, z[r][piece].at(i, p.z.dtype)).value;
        }
        lane.template store<Piece>(p.y, lane.row(first, r), piece, y);
      }
    }
  }
}

struct Storage {
  float d_weight[kThreads * kMaxPieces * kColumns];  // [team, column]
};

template <int kPieces>
__device__ __forceinline__ void store_partial_sums(const Params& params, const Lane<kPieces>& lane,
                                                   const float (&d_weight)[kPieces][kColumns]) {
  float* of_teams = shared_storage<Storage>().d_weight;
  const int width = params.problem.forward.width;
#pragma unroll
  for (int piece = 0; piece < kPieces; ++piece) {
#pragma unroll
    for (int i = 0; i < kColumns; ++i) {
      const int column = lane.column(piece) + i;
      if (column < width) of_teams[lane.team() * width + column] = d_weight[piece][i];
    }
  }
  __syncthreads();
  for (int column = threadIdx.x; column < width; column += kThreads) {
    float sum = 0;
    for (int team = 0; team < params.teams(); ++team) sum += of_teams[team * width + column];
    *params.sums.at(blockIdx.x, 0, column) = sum;
  }
}

template <class Piece, int kPieces, int kRows>
__global__ void __launch_bounds__(kThreads, kPieces == 1 ? kBackwardBlocksPerMultiprocessor : 1)
    backward_kernel(const __grid_constant__ Params params) {
  const NormBackwardProblem& b = params.problem;
  const NormProblem& p = b.forward;
  const Lane<kPieces> lane(params);
  const int block_rows = kRows * params.teams();
  float d_weight[kPieces][kColumns] = {};
#pragma unroll 1
  for (int first = blockIdx.x * block_rows; first < p.rows(); first += gridDim.x * block_rows) {
    Piece x[kRows][kPieces], z[kRows][kPieces], d_y[kRows][kPieces];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      lane.load(x[r], p.x, lane.row(first, r));
      lane.load(z[r], p.z, lane.row(first, r));
      lane.load(d_y[r], b.d_y, lane.row(first, r));
    }
    keep_loads_above();
    // Unrolled, the rows would be interleaved, and spill.
#pragma unroll 1
    for (int r = 0; r < kRows; ++r) {
      const Row row = lane.row(first, r);
      const float inverse_rms = lane.inverse_rms(x[0]);
      const float scale = row.exists ? inverse_rms : 0.0F;
      float u[kPieces][kColumns], along = 0;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        float d_z[kColumns];
#pragma unroll
        for (int i = 0; i < kColumns; ++i) {
          const Activated a = gate(p.activation, z[0][piece].at(i, p.z.dtype));
          const float unit = x[0][piece].at(i, p.x.dtype) * scale, w = lane.weight[piece][i];
          const float incoming = d_y[0][piece].at(i, b.d_y.dtype), gated = incoming * a.value;
          d_weight[piece][i] = fmaf(gated, unit, d_weight[piece][i]);
          d_z[i] = incoming * unit * w * a.slope;
          u[piece][i] = gated * w;
          along = fmaf(u[piece][i], unit, along);
        }
        lane.template store<Piece>(b.d_z, row, piece, d_z);
      }
      along = lane.row_mean(along) * scale;
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        float d_x[kColumns];
#pragma unroll
        for (int i = 0; i < kColumns; ++i)
          d_x[i] = scale * fmaf(-along, x[0][piece].at(i, p.x.dtype), u[piece][i]);
        lane.template store<Piece>(b.d_x, row, piece, d_x);
        static_assert(kRows <= 2);
        x[0][piece] = x[kRows - 1][piece];
        z[0][piece] = z[kRows - 1][piece];
        d_y[0][piece] = d_y[kRows - 1][piece];
      }
    }
  }
  if (b.d_weight.present()) store_partial_sums(params, lane, d_weight);
}

Params params_of(const NormBackwardProblem& b) {
  const NormProblem& p = b.forward;
  const unsigned lanes = std::min(ceil_div(p.width, kColumns), kWarpSize);
  return {b,
          Divisor(std::max(p.heads, 1)),
          Divisor(std::max(p.tokens, 1)),
          static_cast<int>(std::bit_width(lanes - 1)),
          {}};
}

int blocks_of(const Params& params, int rows_in_flight, int most) {
  return std::min(ceil_div(params.problem.forward.rows(), rows_in_flight * params.teams()), most);
}

PartialSums sums_of(const Params& params, void* workspace) {
  const NormBackwardProblem& b = params.problem;
  const int wave = kBackwardBlocksPerMultiprocessor * multiprocessors(current_device());
  return {static_cast<float*>(workspace),
          blocks_of(params, kBackwardRows, wave),
          b.forward.width,
          0,
          {},
          b.d_weight};
}

bool fits_one_piece(const NormProblem& p) { return p.width <= kWarpSize * kColumns; }

}  // namespace

void run(const NormProblem& p, const Launch& launch) {
  NormBackwardProblem b;
  b.forward = p;
  const Params params = params_of(b);
  if (try_few_rows_kernel(p, params.team_shift, launch)) return;
  const Grid grid{blocks_of(params, kForwardRows, kForwardBlocks), kThreads};
  const auto run_packed = [&]<class Piece>(Piece) {
    start<forward_kernel<Piece, 1, kForwardRows>>(grid, launch, params);
  };
  if (fits_one_piece(p) && with_packed_piece<kColumns>(p.width, run_packed, p.x, p.z, p.y)) return;
  start<forward_kernel<GatheredPiece<kColumns>, kMaxPieces, 1>>(grid, launch, params);
}

size_t workspace_bytes(const NormBackwardProblem& b) {
  return b.d_weight.present() ? sums_of(params_of(b), nullptr).bytes() : 0;
}

void run(const NormBackwardProblem& b, const Launch& launch) {
  const NormProblem& p = b.forward;
  Params params = params_of(b);
  params.sums = sums_of(params, launch.workspace);
  const Grid grid{params.sums.rows, kThreads, sizeof(Storage)};
  const auto run_packed = [&]<class Piece>(Piece) {
    start<backward_kernel<Piece, 1, kBackwardRows>>(grid, launch, params);
  };
  if (p.rows() > 0 &&
      !(fits_one_piece(p) &&
        with_packed_piece<kColumns>(p.width, run_packed, p.x, p.z, b.d_y, b.d_x, b.d_z))) {
    start<backward_kernel<GatheredPiece<kColumns>, kMaxPieces, kBackwardRows>>(grid, launch,
                                                                               params);
  }
  start_sums(params.sums, launch);
}

}  // namespace gdn::cuda::portable
