#include "reference/layer.hpp"

#include <cmath>
#include <numeric>
#include <utility>

#include "reference/token_loop.hpp"

namespace gdn::reference {
namespace {

double activate(Activation activation, double x) {
  if (activation == Activation::kNone) return x;
  return activation == Activation::kSilu ? x * sigmoid(x) : sigmoid(x);
}

double slope(Activation activation, double x) {
  if (activation == Activation::kNone) return 1;
  const double of_sigmoid = sigmoid(x) * sigmoid(-x);
  return activation == Activation::kSilu ? sigmoid(x) + x * of_sigmoid : of_sigmoid;
}

// Token t of a channel's line is at index kLead + t, after the initial state and zeros before that.
constexpr int64_t kLead = 8;
using Line = std::vector<double>;

Line line_of(const ConvInputs& in, Rows rows, int64_t channel, std::optional<int64_t> slot) {
  Line line(kLead);
  if (slot && in.initial_state.present()) {
    const int64_t length = in.initial_state.shape[2];
    for (int64_t i = 0; i < length; ++i)
      line[kLead - length + i] = in.initial_state(*slot, channel, i);
  }
  for (int64_t row = rows.begin; row < rows.end; ++row) line.push_back(in.x(0, row, channel));
  return line;
}

double weighted_sum(const ConvInputs& in, const Line& line, int64_t channel, int64_t token) {
  const int64_t width = in.weight.shape[1];
  const double* taps = &in.weight(channel);
  return std::inner_product(taps, taps + width, &line[kLead + token + 1 - width],
                            in.bias.present() ? in.bias(channel) : 0.0);
}

// One row of the norm.
struct NormRow {
  NormRow(const NormInputs& inputs, int64_t first_element) : in(inputs), first(first_element) {
    const double* x = &in.x.values[first];
    const int64_t width = in.x.shape[3];
    scale = 1 / std::sqrt(std::inner_product(x, x + width, x, 0.0) / width +
                          in.epsilon.value_or(1e-6F));
  }

  double unit(int64_t i) const { return scale * in.x.values[first + i]; }
  double weight(int64_t i) const { return in.weight.present() ? in.weight(i) : 1; }
  double gate(int64_t i) const {
    return in.z.present() ? activate(in.activation, in.z.values[first + i]) : 1;
  }

  const NormInputs& in;
  int64_t first;
  double scale;
};

}  // namespace

Served convolve(const ConvInputs& in, Array final_state) {
  const std::vector<Rows> sequences = sequences_of(in.x, in.cu_seqlens);
  Served served(Array(in.x.shape), std::move(final_state), sequences.size());
  for (int64_t n = 0; n < std::ssize(sequences); ++n) {
    const Rows rows = sequences[n];
    const std::optional<int64_t> slot = in.slots.row_to_read(n, in.initial_state);
    served.skipped[n] = !slot;
    if (!slot) continue;
    const std::vector<StateWrite> writes =
        in.slots.writes(n, rows.end - rows.begin, served.final_state);
    for (const StateWrite& write : writes) served.written[write.row] = true;
    for (int64_t channel = 0; channel < in.x.shape[2]; ++channel) {
      const Line line = line_of(in, rows, channel, in.slots.reads_state(n) ? slot : std::nullopt);
      for (int64_t t = 0; t < rows.end - rows.begin; ++t) {
        served.o(0, rows.begin + t, channel) =
            activate(in.activation, weighted_sum(in, line, channel, t));
      }
      for (const auto [row, tokens] : writes) {
        const int64_t length = served.final_state.shape[2];
        for (int64_t i = 0; i < length; ++i)
          served.final_state(row, channel, i) = line[kLead + tokens - length + i];
      }
    }
  }
  return served;
}

ConvGradients convolve_backward(const ConvInputs& in, const Array& d_y,
                                const Array& d_final_state) {
  ConvGradients d{zeros_like(in.x), zeros_like(in.weight), zeros_like(in.bias),
                  zeros_like(in.initial_state)};
  const std::vector<Rows> sequences = sequences_of(in.x, in.cu_seqlens);
  const int64_t width = in.weight.shape[1];
  for (int64_t n = 0; n < std::ssize(sequences); ++n) {
    const auto [begin, end] = sequences[n];
    for (int64_t channel = 0; channel < in.x.shape[2]; ++channel) {
      const Line line = line_of(in, sequences[n], channel, n);
      Line d_line(line.size());
      for (int64_t t = 0; t < end - begin; ++t) {
        const double d_sum =
            d_y(0, begin + t, channel) * slope(in.activation, weighted_sum(in, line, channel, t));
        if (in.bias.present()) d.bias(channel) += d_sum;
        for (int64_t j = 0, at = kLead + t + 1 - width; j < width; ++j, ++at) {
          d.weight(channel, j) += d_sum * line[at];
          d_line[at] += d_sum * in.weight(channel, j);
        }
      }
      const int64_t kept = d_final_state.present() ? d_final_state.shape[2] : 0;
      for (int64_t i = 0; i < kept; ++i)
        d_line[line.size() - kept + i] += d_final_state(n, channel, i);
      const int64_t given = in.initial_state.present() ? in.initial_state.shape[2] : 0;
      for (int64_t i = 0; i < given; ++i)
        d.initial_state(n, channel, i) = d_line[kLead - given + i];
      for (int64_t t = 0; t < end - begin; ++t) d.x(0, begin + t, channel) = d_line[kLead + t];
    }
  }
  return d;
}

Array normalize(const NormInputs& in) {
  Array y(in.x.shape);
  for (int64_t first = 0; first < y.size(); first += y.shape[3]) {
    const NormRow row(in, first);
    for (int64_t i = 0; i < y.shape[3]; ++i)
      y.values[first + i] = row.unit(i) * row.weight(i) * row.gate(i);
  }
  return y;
}

NormGradients normalize_backward(const NormInputs& in, const Array& d_y) {
  NormGradients d{zeros_like(in.x), zeros_like(in.z), zeros_like(in.weight)};
  const int64_t width = in.x.shape[3];
  for (int64_t first = 0; first < d_y.size(); first += width) {
    const NormRow row(in, first);
    const auto d_unit = [&](int64_t i) {
      return d_y.values[first + i] * row.weight(i) * row.gate(i);
    };
    double along = 0;
    for (int64_t i = 0; i < width; ++i) along += d_unit(i) * row.unit(i) / width;
    for (int64_t i = 0, at = first; i < width; ++i, ++at) {
      d.x.values[at] = row.scale * (d_unit(i) - along * row.unit(i));
      const double d_factors = d_y.values[at] * row.unit(i);
      if (in.weight.present()) d.weight(i) += d_factors * row.gate(i);
      if (in.z.present())
        d.z.values[at] = d_factors * row.weight(i) * slope(in.activation, in.z.values[at]);
    }
  }
  return d;
}

}  // namespace gdn::reference
