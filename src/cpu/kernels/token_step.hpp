// One token of the rule, in either layout of the state. With r the decay of each row of S and c
// that of each column:
//
//   u = beta (v - c (r k)^T S)        S' = r S c + k u^T        o = q^T S'
//
// S is read from memory once: its second reading finds it in cache.
//
// Both layouts give the same bits. A sum over keys is kLanes partial sums, each of every kLanes-th
// key, which are then added in halves. They are the lanes of one vector where keys are adjacent in
// memory, and separate vectors where values are.
#pragma once

#include "cpu/kernels/tile.hpp"

namespace gdn::cpu::GDN_ISA {

// Rows in scratch memory, padded with zeros.
struct Token {
  float* k;
  float* q;
  float* key_decay;    // r
  float* decayed_key;  // r k
  float* v;            // becomes u
  float* beta;
  float* value_decay;  // c; read only where a step's kValueDecay is set
  float* o;
  float* partial_sums;  // kLanes rows
};

template <bool kValueDecay>
void find_update(const Token& token, int at, Vector read) {
  const Vector v = vector_at(token.v + at);
  const Vector error = kValueDecay ? v - vector_at(token.value_decay + at) * read : v - read;
  vector_at(token.v + at) = vector_at(token.beta + at) * error;
}

// The compiler may fuse either product of a b + c d with the sum. This leaves it only the other.
[[gnu::always_inline]] inline Vector rounded(Vector product) {
#ifdef __x86_64__
  asm("" : "+v"(product));
#else
  asm("" : "+w"(product));
#endif
  return product;
}

// For a state [value, key]. `next` may be `state`.
template <bool kValueDecay>
void step_values_first(Token token, Tile state, Tile next) {
  constexpr int kRows = 4;  // share each load of k and q
  // Rows read side by side within a page defeat the processor's own prefetcher.
  constexpr int kAhead = 16;
  for (int first = 0; first < state.rows; first += kLanes) {
    Vector partial[kLanes];
    for (int row = 0; row < kLanes; row += kRows) {
      Vector sums[kRows] = {};
      for (int at = 0; at < state.columns; at += kLanes) {
        const Vector key = vector_at(token.decayed_key + at);
        for (int n = 0; n < kRows; ++n) {
          sums[n] += key * vector_at(state[first + row + n] + at);

          prefetch(next[first + row + n + kAhead] + at);
        }
      }
      for (int n = 0; n < kRows; ++n) partial[row + n] = sums[n];
    }
    find_update<kValueDecay>(token, first, sum_each(partial));

    for (int row = 0; row < kLanes; row += kRows) {
      Vector sums[kRows] = {};
      float u[kRows], value_decay[kRows];
      for (int n = 0; n < kRows; ++n) {
        u[n] = token.v[first + row + n];
        value_decay[n] = kValueDecay ? token.value_decay[first + row + n] : 1;
      }
      for (int at = 0; at < state.columns; at += kLanes) {
        const Vector k = vector_at(token.k + at);
        const Vector q = vector_at(token.q + at);
        const Vector key_decay = vector_at(token.key_decay + at);
        for (int n = 0; n < kRows; ++n) {
          Vector s = key_decay * vector_at(state[first + row + n] + at);
          if constexpr (kValueDecay) s *= value_decay[n];
          s = rounded(s) + k * u[n];
          vector_at(next[first + row + n] + at) = s;
          sums[n] += q * s;
          prefetch(state[first + row + n + 2 * kAhead] + at);
        }
      }
      for (int n = 0; n < kRows; ++n) partial[row + n] = sums[n];
    }
    vector_at(token.o + first) = sum_each(partial);
  }
}

// Calls visit<Rows>(key) to cover all keys, nearly in address order. A visit takes `Rows` keys that
// are kLanes apart, and so belong to one partial sum.
template <int Rows = 4, class Visit>
[[gnu::always_inline]] inline void for_each_key_group(int keys, Visit visit, int first = 0) {
  for (; first + Rows * kLanes <= keys; first += Rows * kLanes) {
    for (int key = first; key < first + kLanes; ++key) visit.template operator()<Rows>(key);
  }
  if constexpr (Rows * kLanes > kTileStep) for_each_key_group<Rows / 2>(keys, visit, first);
}

// Returns the sum of one vector of columns, and leaves zeros.
inline Vector take_sum(Tile partial, int at) {
  Vector terms[kLanes];
#pragma GCC unroll 16
  for (int part = 0; part < kLanes; ++part) {
    terms[part] = vector_at(partial[part] + at);
    vector_at(partial[part] + at) = Vector{};
  }
  return sum_vectors(terms);
}

// For a state [key, value]. `next` may be `state`.
template <bool kValueDecay>
void step_keys_first(Token token, Tile state, Tile next) {
  const Tile partial{token.partial_sums, kLanes, state.columns, state.columns};
  fill_zero(partial);
  for_each_key_group(state.rows, [&]<int kRows>(int key) {
    float decayed_key[kRows];
    for (int n = 0; n < kRows; ++n) decayed_key[n] = token.decayed_key[key + n * kLanes];
    float* sums = partial[key % kLanes];
    for (int at = 0; at < state.columns; at += kLanes) {
      Vector sum = vector_at(sums + at);
      for (int n = 0; n < kRows; ++n)
        sum += decayed_key[n] * vector_at(state[key + n * kLanes] + at);
      vector_at(sums + at) = sum;
    }
  });
  for (int at = 0; at < state.columns; at += kLanes)
    find_update<kValueDecay>(token, at, take_sum(partial, at));

  for_each_key_group(state.rows, [&]<int kRows>(int key) {
    float k[kRows], q[kRows], key_decay[kRows];
    for (int n = 0; n < kRows; ++n) {
      k[n] = token.k[key + n * kLanes];
      q[n] = token.q[key + n * kLanes];
      key_decay[n] = token.key_decay[key + n * kLanes];
    }
    float* sums = partial[key % kLanes];
    for (int at = 0; at < state.columns; at += kLanes) {
      const Vector u = vector_at(token.v + at);
      Vector sum = vector_at(sums + at);
      Vector s[kRows];
      for (int n = 0; n < kRows; ++n) {
        s[n] = key_decay[n] * vector_at(state[key + n * kLanes] + at);
        if constexpr (kValueDecay) s[n] *= vector_at(token.value_decay + at);
        s[n] = rounded(s[n]) + k[n] * u;
        sum += q[n] * s[n];
      }
      // After every load, which would wait for an earlier store a multiple of 4 KiB away.
      for (int n = 0; n < kRows; ++n) vector_at(next[key + n * kLanes] + at) = s[n];
      vector_at(sums + at) = sum;
    }
  });
  for (int at = 0; at < state.columns; at += kLanes)
    vector_at(token.o + at) = take_sum(partial, at);
}

}  // namespace gdn::cpu::GDN_ISA
