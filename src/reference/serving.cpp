#include "reference/serving.hpp"

#include <algorithm>
#include <utility>

namespace gdn::reference {
namespace {

// Empty for a void slot.
std::optional<int64_t> row_of(double slot, const Array& pool, const Slots& slots) {
  const auto row = static_cast<int64_t>(slot);
  if (row < 0 || row >= pool.shape[0] || row == slots.padding) return std::nullopt;
  return row;
}

std::optional<int64_t> row_to_read(int64_t sequence, const Array& pool, const Slots& slots) {
  if (!slots.read.present()) return sequence;
  if (!slots.accepted.present()) return row_of(slots.read(sequence), pool, slots);
  const auto count = static_cast<int64_t>(slots.accepted(sequence));
  if (count < 1 || count > slots.read.shape[1]) return std::nullopt;
  return row_of(slots.read(sequence, count - 1), pool, slots);
}

void copy_state(const Array& from, int64_t from_row, Array& to, int64_t to_row) {
  std::copy_n(&from(from_row), from.offset(1), &to(to_row));
}

}  // namespace

Served serve(ForwardInputs inputs, const Slots& slots, Array final_state) {
  const std::vector<Rows> sequences = sequences_of(inputs);
  const int64_t count = std::ssize(sequences);
  Served served{{}, std::move(final_state), std::vector<bool>(count), {}};

  const Shape states{count, inputs.v.shape[2], inputs.q.shape[3], inputs.v.shape[3]};
  const Array pool = std::exchange(inputs.initial_state, Array(states));
  for (int64_t n = 0; n < count && pool.present(); ++n) {
    const std::optional<int64_t> row = row_to_read(n, pool, slots);
    served.skipped[n] = !row;
    const bool from_zero = slots.has_initial_state.present() && slots.has_initial_state(n) == 0;
    if (row && !from_zero) copy_state(pool, *row, inputs.initial_state, n);
  }

  ForwardOutputs out = forward(inputs, slots.interval);
  served.o = std::move(out.o);
  if (served.final_state.present()) served.written.resize(served.final_state.shape[0]);
  for (int64_t n = 0; n < count; ++n) {
    const auto [begin, end] = sequences[n];
    const auto write = [&](const Array& from, std::optional<int64_t> row) {
      if (!row) return;
      copy_state(from, n, served.final_state, *row);
      served.written[*row] = true;
    };
    if (served.skipped[n]) {
      std::fill_n(served.o.values.begin() + served.o.offset(0, begin),
                  served.o.offset(0, end - begin), 0);
      continue;
    }
    if (served.final_state.present() && !slots.writes_to_pool()) write(out.final_state, n);
    if (slots.write.present())
      write(out.final_state, row_of(slots.write(n), served.final_state, slots));
    const int64_t columns = slots.checkpoints.present() ? slots.checkpoints.shape[1] : 0;
    for (int64_t m = 0; m < columns && (m + 1) * slots.interval <= end - begin; ++m) {
      write(out.checkpoints[m], row_of(slots.checkpoints(n, m), served.final_state, slots));
    }
  }
  return served;
}

}  // namespace gdn::reference
