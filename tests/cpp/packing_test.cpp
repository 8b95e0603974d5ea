// Packed, empty and padded sequences, and what must not depend on the rest of the batch.
#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

class Packing : public Conformance {};
GDN_TEST_ON_EVERY_BACKEND(Packing);

// The outputs of sequences [first, last), whose tokens are `rows`.
ForwardOutputs part_of(const ForwardOutputs& outputs, Rows rows, Rows sequences) {
  return {slice(outputs.o, 1, rows), slice(outputs.final_state, 0, sequences)};
}

TEST_P(Packing, EmptySequencesReturnTheirStateBitForBit) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const gdn_dtype index_dtype : {GDN_INT32, GDN_INT64}) {
      ForwardCase c(dtype, {.offsets = {0, 0, 70, 70, 71, 200, 200}});
      c.formats.cu_seqlens.dtype = index_dtype;
      c.state_v_first = index_dtype == GDN_INT64;
      c.initial_state(0, 0, 0, 0) = -0.0;
      c.initial_state(0, 0, 0, 1) = 1e-42;  // a float32 denormal
      round_to(GDN_FLOAT32, c.initial_state);
      const Array states = check(c).value().final_state;
      for (const int n : {0, 2, 5}) {
        expect(same_bits("S", slice(states, 0, {n, n + 1}), slice(c.initial_state, 0, {n, n + 1})),
               text("seq ", n, ' ', c.summary()));
      }
    }
  }
}

TEST_P(Packing, NoTokensAtAll) {
  for (const ForwardSizes& sizes : {ForwardSizes{.batch = 2, .tokens = 0}, packed({0, 0, 0})}) {
    ForwardCase c(GDN_BFLOAT16, sizes);
    round_to(GDN_FLOAT32, c.initial_state);
    expect(same_bits("S", check(c).value().final_state, c.initial_state), c.summary());
    c.initial_state = {};
    check(c);
    c.output_final_state = false;
    check(c);
  }
}

TEST_P(Packing, NoSequencesAtAll) {
  check(ForwardCase(GDN_BFLOAT16, {.batch = 0}));
  check(ForwardCase(GDN_BFLOAT16, {.tokens = 0, .offsets = {0}}));
  check(ForwardCase(GDN_BFLOAT16, {.tokens = 70, .offsets = {0}}));
  check(ForwardCase(GDN_BFLOAT16, {.tokens = 70, .offsets = {30}}));
}

TEST_P(Packing, PaddingIsNeverUsedAndItsOutputIsZero) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int first : {0, 9}) {
      ForwardCase c(dtype, {.tokens = 384, .offsets = {first, 70, 130}});
      poison(c, {0, first});
      poison(c, {130, 384});
      check(c, text("first offset ", first));
    }
  }
}

TEST_P(Packing, NanStaysInItsOwnSequence) {
  for (const gdn_dtype dtype : dtypes()) {
    const ForwardCase clean(dtype, packed({37, 1, 64, 98}));
    const ForwardOutputs expected = check(clean).value();
    const auto expect_untouched = [&](Rows poisoned, Rows rows, Rows sequences) {
      ForwardCase c = clean;
      poison(c, poisoned);
      expect(same_bits(part_of(run(c), rows, sequences), part_of(expected, rows, sequences)),
             text("NaN from token ", poisoned.begin, ' ', c.summary()));
    };
    expect_untouched({0, 37}, {37, 200}, {1, 4});
    expect_untouched({38, 200}, {0, 38}, {0, 2});
  }
}

TEST_P(Packing, ManyShortSequences) {
  const std::vector<int64_t> lengths = random_lengths(150, 0, 20);
  check(ForwardCase(GDN_BFLOAT16, packed(lengths, {.key_heads = 1, .value_heads = 2})));
}

TEST_P(Packing, LargeCountOfSequencesAndHeads) {
  const std::vector<int64_t> lengths = random_lengths(2100, 1, 3);
  ForwardCase c(GDN_BFLOAT16, packed(lengths, {1, 0, 16, 32, 8, 8}));
  c.q = c.k;  // so that no lone token's output is a cancelling q.k
  multiply(c.initial_state, 0.1);
  check(c);
}

TEST_P(Packing, BatchInvariantBitsIgnoreOtherSequences) {
  for (const int others : {23, 300}) {
    std::vector<int64_t> lengths = random_lengths(others + 1, 0, 3000 / others);
    lengths[7] = 5000;
    ForwardCase c(GDN_BFLOAT16, packed(lengths, {.key_heads = 1, .value_heads = 2}));
    for (int64_t t = 0; t < c.g.shape[1]; ++t) c.g(0, t, 0) = 0;
    c.initial_state = {};
    c.batch_invariant = true;
    const Rows rows = sequences_of(c)[7];
    expect(same_bits(part_of(run(c), rows, {7, 8}), check(slice_tokens(c, rows)).value()),
           c.summary());
  }
}

}  // namespace
}  // namespace gdn::support
