// A serving loop on one pool of states. It admits requests, prefills their prompts piece by piece,
// decodes with and without drafts, and evicts them. Each request's outputs are then compared with
// running it alone.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <gated_delta/gated_delta.hpp>
#include <numeric>
#include <random>
#include <type_traits>
#include <vector>

namespace gd = gated_delta;

namespace {

constexpr int64_t H = 2, HV = 4, D = 64;
constexpr int64_t kInputWidth = (2 * H + HV) * D + 2 * HV;  // a token is one row: q, k, v, g, beta
constexpr int64_t kOutputWidth = HV * D;
constexpr int kRequests = 10;
constexpr int kSeats = 3;   // requests that run at once
constexpr int kDrafts = 4;  // a seat has a slot for the state after each token of a draft
constexpr int kPrefillPiece = 100;

// Stands in for the model's input projection.
std::vector<float> random_tokens(int count, std::mt19937& random) {
  std::vector<float> rows(count * kInputWidth);
  std::normal_distribution<float> normal;
  for (float& x : rows) x = normal(random);
  return rows;
}

// Packed sequences. The operators read q, k, v and the raw gates straight from the rows.
struct Batch {
  std::vector<float> rows{};
  std::vector<int32_t> offsets{0};

  void add_tokens(const float* first, int count) {
    rows.insert(rows.end(), first, first + count * kInputWidth);
  }
  void end_sequence() { offsets.push_back(static_cast<int32_t>(rows.size() / kInputWidth)); }
  int64_t sequences() const { return std::ssize(offsets) - 1; }

  // Options is gd::Options for a prefill, and gd::RecurrentOptions for a decode step.
  template <class Options>
  std::vector<float> run(Options options) const {
    static constexpr float kALog[HV] = {-7, -5, -3, -1};
    const int64_t T = offsets.back();
    const auto heads = [&](int64_t column, int64_t count) {
      return gd::ConstTensor(&rows[column], gd::DType::kFloat32, {1, T, count, D},
                             {0, kInputWidth, D, 1});
    };
    const auto gates = [&](int64_t column) {
      return gd::ConstTensor(&rows[column], gd::DType::kFloat32, {1, T, HV}, {0, kInputWidth, 1});
    };
    const auto q = heads(0, H), k = heads(H * D, H), v = heads(2 * H * D, HV);
    const auto g = gates(kInputWidth - 2 * HV), beta = gates(kInputWidth - HV);
    options.cu_seqlens = {offsets.data(), gd::DType::kInt32, {sequences() + 1}};
    options.A_log = {kALog, {HV}};
    options.use_qk_l2norm = options.use_beta_sigmoid = options.state_v_first = true;

    std::vector<float> output(T * kOutputWidth);
    const gd::Tensor o(output.data(), {1, T, HV, D});
    if constexpr (std::is_same_v<Options, gd::Options>) {
      gd::chunk_gated_delta_rule(q, k, v, g, beta, o, options);
    } else {
      gd::fused_recurrent_gated_delta_rule(q, k, v, g, beta, o, options);
    }
    return output;
  }
};

struct Request {
  int prompt;
  int length;
  std::vector<float> tokens;  // the prompt, then what the model will turn out to generate
  std::vector<float> output{};
  int seat = -1;
  int accepted = 1;  // tokens of its last draft, which says which slot holds its state

  int done() const { return static_cast<int>(output.size() / kOutputWidth); }
  const float* next_token() const { return &tokens[done() * kInputWidth]; }

  void keep(const std::vector<float>& batch_output, int first_row, int count) {
    const auto first = batch_output.begin() + first_row * kOutputWidth;
    output.insert(output.end(), first, first + count * kOutputWidth);
  }
};

class Engine {
 public:
  Engine()
      : states_(kSeats * kDrafts * HV * D * D, NAN),
        pool_(states_.data(), {kSeats * kDrafts, HV, D, D}),
        free_seats_(kSeats) {
    std::iota(free_seats_.begin(), free_seats_.end(), 0);
  }

  bool is_idle() const { return running_.empty(); }
  bool has_room() const { return !free_seats_.empty(); }

  // The seat's slots still hold the states of the request before.
  void admit(Request& request) {
    request.seat = free_seats_.back();
    free_seats_.pop_back();
    running_.push_back(&request);
  }

  void prefill() {
    Batch batch;
    std::vector<Request*> members;
    std::vector<int32_t> slots;
    std::vector<uint8_t> has_state;
    for (Request* r : running_) {
      if (r->done() >= r->prompt) continue;
      batch.add_tokens(r->next_token(), std::min(kPrefillPiece, r->prompt - r->done()));
      batch.end_sequence();
      members.push_back(r);
      slots.push_back(r->seat * kDrafts);
      has_state.push_back(r->done() > 0);
    }
    const int64_t N = batch.sequences();
    if (N == 0) return;
    const gd::ConstTensor own_slots(slots.data(), gd::DType::kInt32, {N});
    const auto output = batch.run(
        gd::Options{.initial_state = pool_,
                    .final_state = pool_,
                    .slots = {.read_slots = own_slots,
                              .write_slots = own_slots,
                              .has_initial_state = {has_state.data(), gd::DType::kUInt8, {N}}}});
    for (int n = 0; n < N; ++n)
      members[n]->keep(output, batch.offsets[n], batch.offsets[n + 1] - batch.offsets[n]);
  }

  // Runs up to `width` tokens of each request: its next one, then drafts, of which the last few may
  // be wrong. A width of one is plain decoding.
  void decode(int width, std::mt19937& random) {
    Batch batch;
    std::vector<Request*> members;
    std::vector<int32_t> slots, accepted;
    for (Request* r : running_) {
      if (r->done() < r->prompt) continue;
      accepted.push_back(r->accepted);
      r->accepted =
          std::uniform_int_distribution(1, std::min(width, r->length - r->done()))(random);
      const int wrong = width - r->accepted;
      batch.add_tokens(r->next_token(), r->accepted);
      batch.add_tokens(random_tokens(wrong, random).data(), wrong);
      batch.end_sequence();
      members.push_back(r);
      for (int t = 0; t < kDrafts; ++t) slots.push_back(r->seat * kDrafts + t);
    }
    const int64_t N = batch.sequences();
    if (N == 0) return;
    const gd::ConstTensor own_slots(slots.data(), gd::DType::kInt32, {N, kDrafts});
    const auto output = batch.run(gd::RecurrentOptions{
        .initial_state = pool_,
        .final_state = pool_,
        .slots = {.read_slots = own_slots,
                  .checkpoint_slots = own_slots,
                  .checkpoint_interval = 1,
                  .num_accepted_tokens = {accepted.data(), gd::DType::kInt32, {N}}}});
    for (int n = 0; n < N; ++n) members[n]->keep(output, batch.offsets[n], members[n]->accepted);
  }

  void evict_finished() {
    for (const Request* r : running_) {
      if (r->done() == r->length) free_seats_.push_back(r->seat);
    }
    std::erase_if(running_, [](const Request* r) { return r->done() == r->length; });
  }

 private:
  std::vector<float> states_;
  gd::Tensor pool_;
  std::vector<int> free_seats_;
  std::vector<Request*> running_;
};

// The relative RMS difference from one call on all of the request's tokens.
double difference_from_running_alone(const Request& request) {
  const std::vector<float> alone = Batch{request.tokens, {0, request.length}}.run(gd::Options{});
  double error = 0, size = 0;
  for (size_t i = 0; i < alone.size(); ++i) {
    error += std::pow(request.output[i] - alone[i], 2);
    size += std::pow(alone[i], 2);
  }
  return std::sqrt(error / size);
}

}  // namespace

int main() {
  std::mt19937 random(1);
  std::vector<Request> requests;
  for (int n = 0; n < kRequests; ++n) {
    const int prompt = std::uniform_int_distribution(1, 300)(random);
    const int length = prompt + std::uniform_int_distribution(1, 40)(random);
    requests.push_back({prompt, length, random_tokens(length, random)});
  }

  Engine engine;
  auto waiting = requests.begin();
  for (int step = 0; waiting != requests.end() || !engine.is_idle(); ++step) {
    while (waiting != requests.end() && engine.has_room()) engine.admit(*waiting++);
    engine.prefill();
    engine.decode(step % 2 == 0 ? 1 : kDrafts, random);
    engine.evict_finished();
  }

  bool all_match = true;
  for (const Request& request : requests) {
    const double difference = difference_from_running_alone(request);
    std::printf("prompt of %3d tokens, %2d generated: %.1e from running alone\n", request.prompt,
                request.length - request.prompt, difference);
    all_match &= difference < 1e-4;
  }
  return all_match ? 0 : 1;
}
