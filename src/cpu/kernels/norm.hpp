// The gated RMS norm and its gradients, a row at a time. With r = 1 / sqrt(mean x^2 + epsilon),
// n = r x and a = activation(z):
//
//   y = n w a        dn = dy w a        dx = r (dn - n mean(dn n))
//   dz = dy n w activation'(z)          dw = sum over rows of dy n a
//
// A task's span counts rows, in the order of [batch, token, head].
#pragma once

#include <cmath>

#include "core/layer_problem.hpp"
#include "cpu/kernels/activations.hpp"

namespace gdn::cpu::GDN_ISA {

// What both passes hold.
class NormRow {
 protected:
  NormRow(const NormProblem& p, Arena& arena)
      : p_(p), w_(take(arena)), x_(take(arena)), z_(take(arena)) {}

  Tile take(Arena& arena) const {
    const int columns = round_up(p_.width, kTileStep);
    return {arena.take_floats(columns), 1, columns, 0};
  }

  void load_weight() const {
    const View<1>& w = p_.weight;
    if (!w.present()) return fill(w_, 1);
    load({w.data, w.dtype, 0, 0, w.stride[0], 1, p_.width}, w_);
  }

  // Loads x and z, and returns r.
  float start(int row) {
    const int token = row / p_.heads;
    token_ = {token / p_.tokens, token % p_.tokens, 1};
    head_ = row % p_.heads;
    load(row_of(p_.x), x_);
    if (p_.z.present()) load(row_of(p_.z), z_);
    return 1 / std::sqrt(dot(x_.data, x_.data, x_.columns) / p_.width + p_.epsilon);
  }

  Slice row_of(const View<4>& view) const { return token_rows(view, token_, head_, p_.width); }

  Activated gate(int at) const {
    return p_.z.present() ? activate(p_.activation, vector_at(z_.data + at))
                          : Activated{Vector{} + 1, Vector{}};
  }

  const NormProblem& p_;
  Tile w_, x_, z_;

 private:
  Span token_;
  int head_ = 0;
};

class Norm : NormRow {
 public:
  using Problem = NormProblem;

  Norm(const Problem& p, Arena& arena) : NormRow(p, arena) {}

  void run(const Task& task) {
    load_weight();
    for (int row = task.span.begin; row < task.span.begin + task.span.length; ++row) {
      const float r = start(row);
      for (int at = 0; at < x_.columns; at += kLanes) {
        vector_at(x_.data + at) *= vector_at(w_.data + at) * gate(at).value * r;
      }
      store(x_, row_of(p_.y));
    }
  }
};

class NormBackward : NormRow {
 public:
  using Problem = NormGradientsProblem;

  NormBackward(const Problem& b, Arena& arena)
      : NormRow(b.forward, arena), b_(b), d_(take(arena)) {}

  void run(const Task& task) {
    const Tile d_w{b_.weight_sums + size_t{1} * task.sequence * x_.columns, 1, x_.columns, 0};
    fill_zero(d_w);
    load_weight();
    for (int row = task.span.begin; row < task.span.begin + task.span.length; ++row) {
      const float r = start(row);
      load(row_of(b_.d_y), d_);
      for (int at = 0; at < x_.columns; at += kLanes) {
        const Activated a = gate(at);
        const Vector n = vector_at(x_.data + at) *= r;
        const Vector d_y = vector_at(d_.data + at);
        const Vector w = vector_at(w_.data + at);
        vector_at(d_w.data + at) += d_y * n * a.value;
        vector_at(z_.data + at) = d_y * n * w * a.slope;
        vector_at(d_.data + at) = d_y * w * a.value;
      }
      add_scaled(x_.data, -dot(d_.data, x_.data, x_.columns) / p_.width, d_.data, x_.columns);
      scale_row(d_, 0, r);
      store(d_, row_of(b_.d_x));
      if (b_.d_z.present()) store(z_, row_of(b_.d_z));
    }
  }

 private:
  const Problem& b_;
  Tile d_;  // dy, dn, then dx
};

}  // namespace gdn::cpu::GDN_ISA
