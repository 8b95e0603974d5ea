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

void copy_state(const Array& from, int64_t from_row, Array& to, int64_t to_row) {
  std::copy_n(&from(from_row), from.offset(1), &to(to_row));
}

}  // namespace

std::optional<int64_t> Slots::row_to_read(int64_t sequence, const Array& pool) const {
  if (!read.present()) return sequence;
  if (!accepted.present()) return row_of(read(sequence), pool, *this);
  const auto count = static_cast<int64_t>(accepted(sequence));
  if (count < 1 || count > read.shape[1]) return std::nullopt;
  return row_of(read(sequence, count - 1), pool, *this);
}

std::vector<StateWrite> Slots::writes(int64_t sequence, int64_t length, const Array& pool) const {
  if (!pool.present()) return {};
  if (!writes_to_pool()) return {{sequence, length}};
  std::vector<StateWrite> all;
  const auto add = [&](double slot, int64_t tokens) {
    if (const auto row = row_of(slot, pool, *this); row && tokens <= length)
      all.push_back({*row, tokens});
  };
  if (write.present()) add(write(sequence), length);
  const int64_t columns = checkpoints.present() ? checkpoints.shape[1] : 0;
  for (int64_t m = 0; m < columns; ++m) add(checkpoints(sequence, m), (m + 1) * interval);
  return all;
}

Served::Served(Array output, Array states, size_t sequences)
    : o(std::move(output)),
      final_state(std::move(states)),
      skipped(sequences),
      written(final_state.present() ? final_state.shape[0] : 0) {}

Served serve(ForwardInputs inputs, const Slots& slots, Array final_state) {
  const std::vector<Rows> sequences = sequences_of(inputs);
  const int64_t count = std::ssize(sequences);
  const Shape states{count, inputs.v.shape[2], inputs.q.shape[3], inputs.v.shape[3]};
  const Array pool = std::exchange(inputs.initial_state, Array(states));
  for (int64_t n = 0; n < count && pool.present(); ++n) {
    const std::optional<int64_t> row = slots.row_to_read(n, pool);
    if (row && slots.reads_state(n)) copy_state(pool, *row, inputs.initial_state, n);
  }

  ForwardOutputs out = forward(inputs, slots.interval);
  Served served(std::move(out.o), std::move(final_state), count);
  for (int64_t n = 0; n < count; ++n) {
    const int64_t length = sequences[n].end - sequences[n].begin;
    served.skipped[n] = !slots.row_to_read(n, pool);
    if (served.skipped[n]) {
      std::fill_n(served.o.values.begin() + served.o.offset(0, sequences[n].begin),
                  served.o.offset(0, length), 0);
      continue;
    }
    for (const auto [row, tokens] : slots.writes(n, length, served.final_state)) {
      copy_state(tokens == length ? out.final_state : out.checkpoints[tokens / slots.interval - 1],
                 n, served.final_state, row);
      served.written[row] = true;
    }
  }
  return served;
}

}  // namespace gdn::reference
