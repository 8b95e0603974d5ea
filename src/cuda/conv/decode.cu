// The convolution of a step of decoding as engines call it: packed windows, one pool updated in
// place, and chains of tokens. It gives the bits of edge.cuh in half the instructions.
//
// A thread takes four channels of one sequence. It waits for memory twice: for its slot, while the
// weights and a single token come; and for its history, with the first four of several tokens.
#include "cuda/conv/short.hpp"
#include "cuda/conv/staged_window.cuh"
#include "cuda/layer/narrow_view.cuh"
#include "cuda/layer/sm90_features.cuh"

namespace gdn::cuda::portable {
namespace {

constexpr int kGroup = 4;  // the tokens whose loads are in flight together

struct Params {
  NarrowView<1> read_slots, write_slots;
  int channels;
  int sequences;
  int tokens;  // in each batch row
  int padding_slot;
  int slot_count;
  int state_length;
  int most_drafts;  // zero unless the window rolls
  bool activates;
  bool keeps_skipped_rows;
  const void* weight;
  const void* bias;
  NarrowView<2> x, y;
  NarrowView<3> pool;
  NarrowView<1> accepted;
  View<1> cu_seqlens;
};

enum class Form {
  kSingle,   // one token for each sequence
  kSeveral,  // or a rolling window in a planar pool
  kStaged,   // a rolling window in an interleaved pool
};

template <class Element, Form kForm>
__global__ void __launch_bounds__(kConvThreads, kForm == Form::kSingle    ? 12
                                                : kForm == Form::kSeveral ? 8
                                                                          : 5)
    decode_conv_kernel(const __grid_constant__ Params p) {
  constexpr bool kSingle = kForm == Form::kSingle;
  constexpr bool kStaged = kForm == Form::kStaged;
  const int sequence = blockIdx.y;
  const int channel = (blockIdx.x * kConvThreads + threadIdx.x) * kPackedChannels;
  const bool exists = channel < p.channels;
  const auto fill = [&](int row, float value) {
    const bool wanted = exists && (value != 0.0F || !p.keeps_skipped_rows);
    store_if(p.y.at(row, channel), pack_channels<Element>({value, value, value, value}).words,
             wanted);
  };
  wait_for_previous_kernel();
  if (!kSingle && sequence == p.sequences) {
    const float value = padding_value(p);
    return for_each_padding_token(p, 0, 1, [&](int token) { fill(token, value); });
  }

  const PendingNumber pending_read(sequence, p.read_slots, sequence);
  const PendingNumber pending_write(sequence, p.write_slots, sequence);
  PendingNumber pending_accepted;
  PackedInputs group[kSingle ? 1 : kGroup] = {};
  if (kSingle) load_if(group[0].words, p.x.at(sequence, channel), exists);
  if (!kSingle) pending_accepted = {1, p.accepted, sequence};
  const PackedFilter<Element> filter(static_cast<const Element*>(p.weight) + channel * kUsualWidth,
                                     static_cast<const Element*>(p.bias) + channel, exists,
                                     exists && p.bias != nullptr);
  CheckedSpan checked{{sequence, 0, 1}, false};
  if (!kSingle) checked = PendingSpan(p, sequence).read(p, sequence);
  const int length = checked.span.length;
  const int first_row = kSingle ? sequence : checked.span.batch * p.tokens + checked.span.begin;

  const auto is_padding = [&](int slot) { return slot < 0 || slot == p.padding_slot; };
  const int read_slot = pending_read.read();
  const int write_slot = pending_write.read();
  const int accepted = kSingle ? 1 : pending_accepted.read();
  const bool rolls = kStaged || (!kSingle && p.most_drafts > 0);
  const bool writes = !is_padding(write_slot);
  const bool broken =
      checked.broken || read_slot >= p.slot_count || (writes && write_slot >= p.slot_count) ||
      (rolls && (accepted < 1 || accepted > p.most_drafts || length > p.most_drafts));
  if (!exists || (rolls && length == 0)) return;
  const PackedSlot target(p.pool.at(write_slot, channel), p.pool.stride[2], p.state_length);
  const StagedWindow staged(kUsualWidth - 2 + p.most_drafts, p.channels - channel);
  const auto store_column = [&](int column, const PackedInputs& inputs) {
    if (!rolls || !writes) return;
    kStaged ? staged.store_column(column, inputs) : target.store_column(column, inputs);
  };
  if (is_padding(read_slot) || broken) {
    const float value = is_padding(read_slot) ? 0.0F : NAN;
#pragma unroll 1
    for (int t = 0; t < length; ++t) fill(first_row + t, value);
    const PackedInputs nan = pack_channels<Element>({NAN, NAN, NAN, NAN});
    if (value == 0.0F || !writes || write_slot >= p.slot_count) return;
    if (!kStaged) return target.store({nan, nan, nan, nan});
    staged.start_loads(p.pool.at(write_slot, channel));
    staged.finish_loads();
    for (int column = 0; column < kUsualWidth - 1; ++column) store_column(column, nan);
    return staged.put_back(p.pool.at(write_slot, channel));
  }

  PackedWindow window = {};
  const PackedSlot source(p.pool.at(read_slot, channel, accepted - 1), p.pool.stride[2],
                          p.state_length);
  kStaged ? staged.start_loads(p.pool.at(read_slot, channel)) : source.start_loads(window);
  const auto load_group = [&](int first) {
#pragma unroll
    for (int i = 0; i < (kSingle ? 0 : kGroup); ++i) {
      load_if(group[i].words, p.x.at(first_row + first + i, channel), first + i < length);
    }
  };
  load_group(0);
  if constexpr (kStaged) {
    staged.finish_loads();
#pragma unroll
    for (int j = 1; j < kUsualWidth; ++j) window[j] = staged.column(accepted - 2 + j);
    // The later columns of the slot that is written keep their contents.
    if (writes && write_slot != read_slot) {
      staged.start_loads(p.pool.at(write_slot, channel));
      staged.finish_loads();
    }
  } else {
    source.finish_loads(window);
  }
  store_column(0, window[2]);
  store_column(1, window[3]);
#pragma unroll 1
  for (int first = 0; first < length; first += kGroup) {
    if (first > 0) load_group(first);
#pragma unroll
    for (int i = 0; i < (kSingle ? 1 : kGroup); ++i) {
      if (first + i >= length) break;
#pragma unroll
      for (int j = 0; j < kUsualWidth; ++j)
        window[j] = j + 1 < kUsualWidth ? window[j + 1] : group[i];
      store_column(kUsualWidth - 2 + first + i, group[i]);
      store_if(p.y.at(first_row + first + i, channel), filter.outputs(window, p.activates).words,
               true);
    }
  }
  if (!rolls && writes) target.store(window);
  if (kStaged && writes) staged.put_back(p.pool.at(write_slot, channel));
}

template <class Element, Form kForm>
void start_form(const Params& params, const Launch& launch) {
  constexpr auto kKernel = decode_conv_kernel<Element, kForm>;
  start<kKernel>({.blocks = ceil_div(params.channels, kConvThreads * kPackedChannels),
                  .threads = kConvThreads,
                  .shared_bytes = kForm == Form::kStaged ? StagedWindow::shared_bytes(
                                                               kUsualWidth - 2 + params.most_drafts)
                                                         : 0,
                  .overlaps_previous = runs_sm90_code<kKernel>(launch.device),
                  .rows = params.sequences + (params.cu_seqlens.present() ? 1 : 0)},
                 launch, params);
}

template <class Element>
void start_kernel(const Params& params, const Launch& launch) {
  if (params.most_drafts > 0 && params.pool.stride[2] == kHalfBytes)
    return start_form<Element, Form::kStaged>(params, launch);
  const bool single = params.tokens == 1 && !params.cu_seqlens.present() && params.most_drafts == 0;
  single ? start_form<Element, Form::kSingle>(params, launch)
         : start_form<Element, Form::kSeveral>(params, launch);
}

}  // namespace

bool try_decoding_kernel(const ConvProblem& p, const Launch& launch) {
  if (!has_packed_windows(p) && !has_staged_windows(p)) return false;
  const StateSlots& slots = p.slots;
  if (!slots.in_place || slots.checkpoints.present() || slots.has_initial_state.present() ||
      slots.accepted.present() || slots.read.present() != slots.write.present() ||
      p.parents.present() || !p.y.present() || p.sequences == 0 || p.sequences >= kMostGridRows) {
    return false;
  }
  Narrower narrow(p.batch, p.tokens);
  const Params params{
      .read_slots = narrow(View<1>{slots.read.data, slots.read.dtype, {slots.read.stride[0]}}),
      .write_slots = narrow(slots.write),
      .channels = p.channels,
      .sequences = p.sequences,
      .tokens = p.tokens,
      .padding_slot = slots.read.present() ? slots.padding : kNoSlot,
      .slot_count = slots.initial_rows,
      .state_length = p.state_length,
      .most_drafts = p.most_drafts,
      .activates = p.activation == Activation::kSilu,
      .keeps_skipped_rows = slots.keeps_skipped_rows,
      .weight = p.weight.data,
      .bias = p.bias.data,
      .x = narrow.tokens(p.x),
      .y = narrow.tokens(p.y),
      .pool = narrow(p.initial_state),
      .accepted = narrow(p.accepted),
      .cu_seqlens = p.cu_seqlens};
  if (!narrow.all_fit()) return false;
  p.x.dtype == DType::kFloat16 ? start_kernel<__half>(params, launch)
                               : start_kernel<__nv_bfloat16>(params, launch);
  return true;
}

}  // namespace gdn::cuda::portable
