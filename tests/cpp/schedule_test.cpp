// A property of serving: however requests are batched, split, drafted and moved through one pool,
// each gets the outputs of running it alone.
#include <algorithm>
#include <array>
#include <functional>
#include <numeric>
#include <utility>

#include "arrays.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

constexpr int kRequests = 7;
constexpr int kMostRunning = 3;
constexpr int kColumns = 4;  // the slots of a request: one for each token of a draft
constexpr int kSharedPrefix = 64;
constexpr int kPrefixSlot = 1;  // slot 0 is padding
constexpr int kPoolRows = 2 + kMostRunning * kColumns;
constexpr std::array kTokenInputs = {&ForwardCase::q, &ForwardCase::k, &ForwardCase::v,
                                     &ForwardCase::g, &ForwardCase::beta};

void copy_token(const ForwardCase& from, int64_t token, ForwardCase& to, int64_t row) {
  for (const auto input : kTokenInputs) {
    std::copy_n(&(from.*input)(0, token), (from.*input).offset(0, 1), &(to.*input)(0, row));
  }
}

struct Request {
  ForwardCase tokens;
  int64_t prompt;
  bool shares_prefix;
  Array o{};
  int64_t first = 0;  // the first token that was computed, and not taken from the cache
  int64_t done = 0;
  int first_slot = 0;  // zero unless it is running
  int state_slot = 0;

  int64_t length() const { return tokens.q.shape[1]; }
};

// One row of a batch. Tokens that are not in `kept` are wrong drafts.
struct Row {
  Request* request;  // null for padding
  int64_t length;
  std::vector<int64_t> kept{};
};

class Engine {
 public:
  using Run = std::function<ForwardOutputs(const ServingCase&)>;

  Engine(uint64_t seed, gdn_dtype dtype, Run run)
      : random_(seed), dtype_(dtype), run_(std::move(run)) {
    const ForwardCase prefix = random_tokens({kSharedPrefix});
    for (int n = 0; n < kRequests; ++n) {
      const bool shares_prefix = random_.coin();
      const int64_t prompt = random_.between(1, 100) + (shares_prefix ? kSharedPrefix : 0);
      Request& r = requests.emplace_back(
          Request{random_tokens({prompt + random_.between(1, 12)}), prompt, shares_prefix});
      for (int t = 0; t < kSharedPrefix && shares_prefix; ++t) copy_token(prefix, t, r.tokens, t);
      r.tokens.initial_state = {};
      r.o = Array(r.tokens.v.shape);
    }
    pool_ = Array({kPoolRows, 2, 32, 48}, kNan);
    v_first_ = random_.coin();
  }

  void serve_all() {
    while (std::ranges::any_of(requests, [](const Request& r) { return r.done < r.length(); })) {
      if (random_.coin()) admit();
      if (random_.coin()) prefill();
      decode();
      for (Request& r : requests) {
        const bool preempted = random_.between(0, 40) == 0;
        if (r.first_slot != 0 && (r.done == r.length() || preempted)) evict(r);
      }
    }
  }

  std::vector<Request> requests;

 private:
  ForwardCase random_tokens(const Shape& lengths) {
    ForwardCase c(dtype_, packed(lengths, {1, 0, 1, 2, 32, 48}), random_.between(1, 1 << 30));
    add(c.q, c.k, 2);  // so that no lone token's output is a cancelling q.k
    for (Array* array : {&c.q, &c.k, &c.v}) round_to(dtype_, *array);
    return c;
  }

  void admit() {
    for (Request& r : requests) {
      if (free_slots_.empty() || r.first_slot != 0 || r.done == r.length()) continue;
      r.first_slot = r.state_slot = free_slots_.back();
      free_slots_.pop_back();
      r.first = r.done = r.shares_prefix && prefix_is_cached_ ? kSharedPrefix : 0;
      if (r.done > 0) r.state_slot = kPrefixSlot;
      return;
    }
  }

  void evict(Request& r) { free_slots_.push_back(std::exchange(r.first_slot, 0)); }

  // Some of the running requests that are in or past their prompt, among padding rows.
  std::vector<Row> pick_rows(bool in_prompt) {
    std::vector<Row> rows;
    for (Request& r : requests) {
      if (random_.between(0, 9) == 0) rows.push_back({nullptr, random_.between(0, 2)});
      const bool is_ready = r.first_slot != 0 && (r.done < r.prompt) == in_prompt;
      if (is_ready && random_.between(0, 3) > 0) rows.push_back({&r, 0});
    }
    return rows;
  }

  void prefill() {
    std::vector<Row> rows = pick_rows(/*in_prompt=*/true);
    const int64_t count = std::ssize(rows);
    reference::Slots slots{
        Array({count}), Array({count}), Array({count}), Array({count, 1}), {}, kSharedPrefix, 0};
    for (int64_t n = 0; n < count; ++n) {
      Request* r = rows[n].request;
      if (r == nullptr) continue;
      rows[n].length = std::min(r->prompt - r->done, random_.between(1, 150));
      rows[n].kept.resize(rows[n].length);
      std::iota(rows[n].kept.begin(), rows[n].kept.end(), 0);
      slots.read(n) = std::exchange(r->state_slot, r->first_slot);
      slots.write(n) = r->first_slot;
      slots.has_initial_state(n) = r->done > 0;
      if (r->shares_prefix && r->done == 0 && rows[n].length >= kSharedPrefix &&
          !prefix_is_cached_) {
        slots.checkpoints(n, 0) = kPrefixSlot;
        prefix_is_cached_ = true;
      }
    }
    run_batch(Operator::kChunked, rows, slots, {});
  }

  // One token, a chain of drafts or a tree of them. The right tokens are the path to one of them.
  void decode() {
    std::vector<Row> rows = pick_rows(/*in_prompt=*/false);
    const int64_t count = std::ssize(rows);
    const bool trees = random_.coin();
    const int64_t most = random_.coin() ? 1 : kColumns;
    Array table({count, kColumns}), accepted({count}, 1), parents({count, kColumns});
    for (int64_t n = 0; n < count; ++n) {
      Request* r = rows[n].request;
      if (r == nullptr) continue;
      rows[n].length = std::min(r->length() - r->done, random_.between(1, most));
      for (int t = 0; t < kColumns; ++t) {
        table(n, t) = r->first_slot + t;
        parents(n, t) = trees ? random_.between(-1, t - 1) : t - 1;
      }
      const int64_t last = random_.between(0, rows[n].length - 1);
      for (int64_t t = last; t >= 0; t = static_cast<int64_t>(parents(n, t)))
        rows[n].kept.insert(rows[n].kept.begin(), t);
      accepted(n) = std::exchange(r->state_slot, r->first_slot + last) - r->first_slot + 1;
    }
    run_batch(Operator::kRecurrent, rows, {table, {}, {}, table, accepted, 1, 0},
              trees ? parents : Array());
  }

  void run_batch(Operator op, const std::vector<Row>& rows, const reference::Slots& slots,
                 const Array& parents) {
    Shape lengths;
    for (const Row& row : rows) lengths.push_back(row.length);
    ServingCase c(op, random_tokens(lengths));
    c.initial_state = pool_;
    c.slots = slots;
    c.parents = parents;
    c.in_place = true;
    c.state_v_first = v_first_;
    const std::vector<Rows> places = sequences_of(c);
    const auto for_each_kept_token = [&](auto visit) {
      for (size_t n = 0; n < rows.size(); ++n) {
        for (size_t i = 0; i < rows[n].kept.size(); ++i) {
          visit(*rows[n].request, rows[n].request->done + i, places[n].begin + rows[n].kept[i]);
        }
      }
    };
    for_each_kept_token(
        [&](Request& r, int64_t token, int64_t place) { copy_token(r.tokens, token, c, place); });
    ForwardOutputs out = run_(c);
    for_each_kept_token([&](Request& r, int64_t token, int64_t place) {
      std::copy_n(&out.o(0, place), out.o.offset(0, 1), &r.o(0, token));
    });
    for (const Row& row : rows) {
      if (row.request != nullptr) row.request->done += std::ssize(row.kept);
    }
    pool_ = std::move(out.final_state);
  }

  Random random_;
  gdn_dtype dtype_;
  Run run_;
  Array pool_;
  bool v_first_;
  bool prefix_is_cached_ = false;
  std::vector<int> free_slots_ = {2, 2 + kColumns, 2 + 2 * kColumns};
};

class Schedules : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(Schedules);

TEST_P(Schedules, EachRequestGetsWhatItWouldAlone) {
  for (int seed = 0; seed < 8; ++seed) {
    Engine engine(seed, dtypes()[seed % dtypes().size()],
                  [](const ServingCase& c) { return run(c); });
    engine.serve_all();
    for (size_t n = 0; n < engine.requests.size(); ++n) {
      const Request& r = engine.requests[n];
      const Rows computed{r.first, r.length()};
      const int64_t prompt = r.prompt - r.first;
      expect(compare_tokens("o", slice(r.o, 1, computed),
                            slice(reference::forward(r.tokens).o, 1, computed),
                            {{0, prompt}, {prompt, r.length() - r.first}}, r.tokens.tolerance()),
             text("seed=", seed, " request ", n, " (seq 0 is its prompt)"));
    }
  }
}

}  // namespace
}  // namespace gdn::support
