// The backward pass on packed, empty and padded sequences, and what its bits must not depend on.
#include "arrays.hpp"
#include "cases.hpp"
#include "conformance.hpp"

namespace gdn::support {
namespace {

class BackwardPacking : public Conformance {
 protected:
  void expect_repeats_identical(int tokens, int repeats) {
    const ForwardCase forward(GDN_BFLOAT16, packed({tokens, 70}, {1, 0, 1, 4}));
    BackwardCall call(BackwardCase(with_every_fused_option(forward)), target());
    call.use_saved();
    call.run_step();
    const Gradients first = call.outputs();
    for (int repeat = 1; repeat < repeats; ++repeat) {
      call.clear_outputs();
      call.run_step();
      expect(same_bits(call.outputs(), first), text("repeat ", repeat));
    }
  }
};
GDN_TEST_ON_EVERY_BACKEND(BackwardPacking);

void poison_with_d_o(BackwardCase& c, Rows rows) {
  poison(c, rows);
  fill_tokens(c.d_o, rows, kNan);
}

// The gradients of a range of sequences, whose tokens are `rows`.
Gradients part_of(Gradients d, Rows rows, Rows sequences) {
  for (Array* array : {&d.q, &d.k, &d.v, &d.g, &d.beta}) *array = slice(*array, 1, rows);
  d.initial_state = slice(d.initial_state, 0, sequences);
  return d;
}

TEST_P(BackwardPacking, EmptySequencesPassTheirGradientThrough) {
  for (const gdn_dtype dtype : main_dtypes()) {
    for (const gdn_dtype index_dtype : {GDN_INT32, GDN_INT64}) {
      BackwardCase c(dtype, {1, 200, 1, 2, 128, 128, {0, 0, 70, 70, 71, 200, 200}});
      c.formats.cu_seqlens.dtype = index_dtype;
      c.state_v_first = index_dtype == GDN_INT64;
      round_to(GDN_FLOAT32, c.d_final_state);
      const Array got = check(c).value().initial_state;
      for (const int n : {0, 2, 5}) {
        expect(same_bits("d_S0", slice(got, 0, {n, n + 1}), slice(c.d_final_state, 0, {n, n + 1})),
               text("seq ", n, ' ', c.summary()));
      }
    }
  }
}

TEST_P(BackwardPacking, NoTokensOrNoSequencesAtAll) {
  for (const ForwardSizes& sizes :
       {ForwardSizes{.batch = 2, .tokens = 0}, packed({0, 0, 0}), ForwardSizes{.batch = 0},
        ForwardSizes{.tokens = 0, .offsets = {0}}, ForwardSizes{.tokens = 70, .offsets = {30}}}) {
    check(BackwardCase(GDN_BFLOAT16, sizes));
    BackwardCase c(with_every_fused_option(ForwardCase(GDN_BFLOAT16, sizes)));
    c.d_final_state = {};
    check(c);
    c.initial_state = {};
    check(c);
  }
}

TEST_P(BackwardPacking, PaddingIsNeverUsedAndItsGradientsAreZero) {
  for (const gdn_dtype dtype : dtypes()) {
    for (const int first : {0, 9}) {
      const ForwardCase plain(dtype, {1, 384, 1, 4, 128, 128, {first, 70, 130}});
      BackwardCase c(first == 0 ? plain : with_every_fused_option(plain));
      poison_with_d_o(c, {0, first});
      poison_with_d_o(c, {130, 384});
      check(c, text("first offset ", first));
    }
  }
}

TEST_P(BackwardPacking, NanStaysInItsOwnSequence) {
  for (const gdn_dtype dtype : dtypes()) {
    const BackwardCase clean(dtype, packed({37, 1, 64, 98}, {1, 0, 1, 2}));
    const Gradients expected = check(clean).value();
    const auto expect_untouched = [&](Rows poisoned, Rows rows, Rows sequences) {
      BackwardCase c = clean;
      poison_with_d_o(c, poisoned);
      expect(same_bits(part_of(run(c), rows, sequences), part_of(expected, rows, sequences)),
             text("NaN from token ", poisoned.begin, ' ', c.summary()));
    };
    expect_untouched({0, 37}, {37, 200}, {1, 4});
    expect_untouched({38, 200}, {0, 38}, {0, 2});
  }
}

TEST_P(BackwardPacking, SequencesThatStartAndEndAroundSegmentEdges) {
  check(BackwardCase(GDN_BFLOAT16,
                     packed({127, 129, 128, 1, 255, 0, 257, 64, 65}, {1, 0, 1, 2, 64, 64})));
}

TEST_P(BackwardPacking, ManyShortSequences) {
  check(BackwardCase(with_every_fused_option(
      ForwardCase(GDN_BFLOAT16, packed(random_lengths(60, 0, 7), {1, 0, 2, 4, 32, 32})))));
}

TEST_P(BackwardPacking, LargeCountOfSequencesAndHeads) {
  check(BackwardCase(GDN_BFLOAT16, packed(random_lengths(2100, 1, 3), {1, 0, 16, 32, 8, 8})));
}

TEST_P(BackwardPacking, BatchInvariantBitsIgnoreOtherSequences) {
  for (const int others : {23, 300}) {
    std::vector<int64_t> lengths = random_lengths(others + 1, 0, 1500 / others);
    lengths[7] = 5000;
    BackwardCase c(GDN_BFLOAT16, packed(lengths, {1, 0, 1, 2, 64, 64}));
    for (int64_t t = 0; t < c.g.shape[1]; ++t) c.g(0, t, 0) = 0;
    c.batch_invariant = true;
    const Rows rows = sequences_of(c)[7];
    BackwardCase alone(slice_tokens(c, rows));
    alone.initial_state = slice(c.initial_state, 0, {7, 8});
    alone.d_final_state = slice(c.d_final_state, 0, {7, 8});
    alone.d_o = slice(c.d_o, 1, rows);
    expect(same_bits(part_of(run(c), rows, {7, 8}), run(alone)), c.summary());
  }
}

TEST_P(BackwardPacking, RepeatsGiveTheSameBits) { expect_repeats_identical(300, 3); }

TEST_P(BackwardPacking, LargeCountOfRepeatsGivesTheSameBits) {
  expect_repeats_identical(1100, 200);
}

}  // namespace
}  // namespace gdn::support
