// Float32 matrices in a thread's scratch memory, and the arithmetic on them.
#pragma once

#include <cstddef>

#include "core/problem.hpp"
#include "cpu/kernels/vector.hpp"

namespace gdn::cpu::GDN_ISA {

// Tiles are padded with zeros to multiples of this, so that no loop has a remainder.
inline constexpr int kTileStep = 16;

constexpr int round_up(int count, int step) { return ceil_div(count, step) * step; }

struct Tile {
  float* data;
  int rows;
  int columns;
  ptrdiff_t stride;

  float* operator[](int row) const { return data + row * stride; }
  Tile row_range(int first, int count) const { return {(*this)[first], count, columns, stride}; }
  Tile column_range(int first, int count) const { return {data + first, rows, count, stride}; }
};

// Hands out consecutive tiles, each aligned to 64 bytes. With null memory it only counts.
class Arena {
 public:
  explicit Arena(float* memory) : memory_(memory) {}

  Tile take(int rows, int columns) {
    Tile tile{memory_ == nullptr ? nullptr : memory_ + used_, round_up(rows, kTileStep),
              round_up(columns, kTileStep), round_up(columns, kTileStep)};
    used_ += tile.rows * tile.stride;
    return tile;
  }

  size_t used() const { return used_; }

 private:
  float* memory_;
  size_t used_ = 0;
};

inline void fill_zero(Tile tile) {
  for (int row = 0; row < tile.rows; ++row) {
    for (int at = 0; at < tile.columns; at += kLanes) vector_at(tile[row] + at) = Vector{};
  }
}

inline void scale_row(Tile tile, int row, float factor) {
  for (int at = 0; at < tile.columns; at += kLanes) vector_at(tile[row] + at) *= factor;
}

inline void transpose(Tile from, Tile to) {
  for (int column = 0; column < from.columns; ++column) {
    for (int row = 0; row < from.rows; ++row) to[column][row] = from[row][column];
  }
}

// One block of c, held in registers. Each element sums its products in the order of b's rows.
template <int Rows, int Vectors, bool Accumulate>
void multiply_block(Tile a, Tile b, Tile c, float c_factor) {
  Vector sum[Rows][Vectors];
  for (int i = 0; i < Rows; ++i) {
    for (ptrdiff_t j = 0; j < Vectors; ++j) {
      sum[i][j] = Accumulate ? c_factor * vector_at(c[i] + j * kLanes) : Vector{};
    }
  }
  for (int inner = 0; inner < b.rows; ++inner) {
    for (int i = 0; i < Rows; ++i) {
      for (ptrdiff_t j = 0; j < Vectors; ++j) {
        sum[i][j] += a[i][inner] * vector_at(b[inner] + j * kLanes);
      }
    }
  }
  for (int i = 0; i < Rows; ++i) {
    for (ptrdiff_t j = 0; j < Vectors; ++j) vector_at(c[i] + j * kLanes) = sum[i][j];
  }
}

// The columns of a register block.
inline constexpr int kPanel = 2 * kLanes;

template <bool Accumulate>
void multiply_blocks(Tile a, Tile b, Tile c, float c_factor) {
  constexpr int kRows = kLanes == 16 ? 8 : 4;  // the sums fill half of the registers
  for (int column = 0; column < c.columns; column += kPanel) {
    const Tile b_panel = b.column_range(column, kPanel);
    for (int row = 0; row < c.rows; row += kRows) {
      const Tile a_rows = a.row_range(row, kRows);
      const Tile block = c.row_range(row, kRows).column_range(column, kPanel);
      if (column + kPanel <= c.columns) {
        multiply_block<kRows, 2, Accumulate>(a_rows, b_panel, block, c_factor);
      } else {
        multiply_block<kRows, 1, Accumulate>(a_rows, b_panel, block, c_factor);
      }
    }
  }
}

// c = a b
inline void multiply(Tile a, Tile b, Tile c) { multiply_blocks<false>(a, b, c, 0); }

// c = c_factor c + a b
inline void multiply_add(Tile a, Tile b, Tile c, float c_factor) {
  multiply_blocks<true>(a, b, c, c_factor);
}

// x = (I + strict_lower(l))^-1 x, by forward substitution: stable where a power series is not.
inline void solve_unit_lower(Tile l, Tile x) {
  for (int column = 0; column < x.columns; column += kPanel) {
    for (int i = 1; i < x.rows; ++i) {
      Vector left = vector_at(x[i] + column);
      Vector right = vector_at(x[i] + column + kLanes);
      for (int j = 0; j < i; ++j) {
        left -= l[i][j] * vector_at(x[j] + column);
        right -= l[i][j] * vector_at(x[j] + column + kLanes);
      }
      vector_at(x[i] + column) = left;
      vector_at(x[i] + column + kLanes) = right;
    }
  }
}

}  // namespace gdn::cpu::GDN_ISA
