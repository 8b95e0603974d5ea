// Matrix products of tiles. A block of the result stays in registers, and each step multiplies
// single elements of the left factor by vectors of the right one. Every element sums its products
// in the order of the right factor's rows, so its bits do not depend on the blocks.
#pragma once

#include "cpu/kernels/tile.hpp"

namespace gdn::cpu::GDN_ISA {

// The columns of a block.
inline constexpr int kPanel = kLanes == 16 ? 32 : 16;

// A left factor is read one element at a time, so transposing it costs nothing.
struct Transposed {
  Tile tile;
};

inline float element(Tile a, int row, int inner) { return a[row][inner]; }
inline float element(Transposed a, int row, int inner) { return a.tile[inner][row]; }
inline Tile rows_from(Tile a, int row) { return a.row_range(row, a.rows - row); }
inline Transposed rows_from(Transposed a, int row) {
  return {a.tile.column_range(row, a.tile.columns - row)};
}

// `start(row, column)` gives the vector that a sum starts from.
template <int Rows, int Vectors, class Left, class Start>
[[gnu::always_inline]] inline void multiply_block(Left a, Tile b, Start start, Tile c, int row,
                                                  int column) {
  const Left left = rows_from(a, row);
  Vector sum[Rows][Vectors];
#pragma GCC unroll 16
  for (int n = 0; n < Rows * Vectors; ++n) {
    sum[n / Vectors][n % Vectors] = start(row + n / Vectors, column + n % Vectors * kLanes);
  }
  const float* right = b.data + column;
  int inner = 0;
  do {
#pragma GCC unroll 16
    for (int n = 0; n < Rows * Vectors; ++n) {
      sum[n / Vectors][n % Vectors] +=
          element(left, n / Vectors, inner) * vector_at(right + n % Vectors * kLanes);
    }
    right += b.stride;
  } while (++inner < b.rows);
#pragma GCC unroll 16
  for (int n = 0; n < Rows * Vectors; ++n) {
    vector_at(c[row + n / Vectors] + column + n % Vectors * kLanes) = sum[n / Vectors][n % Vectors];
  }
}

// kTileStep rows of the result, in blocks that leave a few registers for the factors.
template <int Vectors, class Left, class Start>
[[gnu::always_inline]] inline void multiply_band(Left a, Tile b, Start start, Tile c, int row,
                                                 int column) {
#if defined(__AVX512F__)
  constexpr int kRows = 8;
#elif defined(__AVX2__)
  constexpr int kRows = 6;
#elif defined(__aarch64__)
  constexpr int kRows = 4;
#else
  constexpr int kRows = 2;
#endif
  constexpr int kRest = kTileStep % kRows;
#pragma GCC unroll 1
  for (int first = row; first < row + kTileStep - kRest; first += kRows) {
    multiply_block<kRows, Vectors>(a, b, start, c, first, column);
  }
  if constexpr (kRest > 0)
    multiply_block<kRest, Vectors>(a, b, start, c, row + kTileStep - kRest, column);
}

template <class Left, class Start>
[[gnu::noinline]] void multiply_from(Left a, Tile b, Start start, Tile c) {
  for (int column = 0; column < c.columns; column += kPanel) {
    for (int row = 0; row < c.rows; row += kTileStep) {
      if (kPanel == kTileStep || column + kPanel <= c.columns) {
        multiply_band<kPanel / kLanes>(a, b, start, c, row, column);
      } else {
        multiply_band<kTileStep / kLanes>(a, b, start, c, row, column);
      }
    }
  }
}

// c = a b
inline void multiply(Tile a, Tile b, Tile c) {
  multiply_from(
      a, b, [](int, int) { return Vector{}; }, c);
}

// c += a b
inline void multiply_add(Tile a, Tile b, Tile c) {
  multiply_from(
      a, b, [c](int row, int column) { return vector_at(c[row] + column); }, c);
}

// c = a b + factor old, where old may be c.
inline void multiply_add(Transposed a, Tile b, float factor, Tile old, Tile c) {
  multiply_from(
      a, b, [=](int row, int column) { return factor * vector_at(old[row] + column); }, c);
}

}  // namespace gdn::cpu::GDN_ISA
