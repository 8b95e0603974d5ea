#include "gdn/roofline.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "gated_delta/gated_delta.h"

namespace gdn::tool {
namespace {

// Runs enough independent chains to hide their latency, and returns the count of operations.
template <class Vector>
[[gnu::always_inline]] inline double multiply_add_chains() {
  constexpr int kChains = 12, kSteps = 1 << 21;
  volatile float opaque = 0.5;  // the compiler can neither fold the chains nor drop them
  const float factor = opaque;
  Vector chains[kChains] = {};
  for (Vector& chain : chains) chain += opaque;
  for (int step = 0; step < kSteps; ++step) {
    for (Vector& chain : chains) chain = chain * factor + factor;
  }
  constexpr int kLanes = sizeof(Vector) / sizeof(float);
  for (const Vector& chain : chains) {
    for (int lane = 0; lane < kLanes; ++lane) opaque = chain[lane];
  }
  return 2.0 * kLanes * kChains * kSteps;
}

using Floats4 [[gnu::vector_size(16)]] = float;

#ifdef __x86_64__
using Floats8 [[gnu::vector_size(32)]] = float;
using Floats16 [[gnu::vector_size(64)]] = float;
[[gnu::target("fma")]] double chains_of_8() { return multiply_add_chains<Floats8>(); }
[[gnu::target("avx512f")]] double chains_of_16() { return multiply_add_chains<Floats16>(); }
#endif

double widest_chains() {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx512f")) return chains_of_16();
  if (__builtin_cpu_supports("fma")) return chains_of_8();
#endif
  return multiply_add_chains<Floats4>();
}

}  // namespace

double median_seconds(const support::Stream& stream, const support::Stream::Work& work) {
  // On a GPU, calls in a row keep the queue full, so that the host's launch time is not counted.
  const int calls = stream.handle() == nullptr ? 1 : 10;
  const auto in_a_row = [&] {
    for (int call = 0; call < calls; ++call) work();
  };
  in_a_row();
  std::array<double, 9> samples{};
  for (double& sample : samples) sample = stream.seconds(in_a_row) / calls;
  std::sort(samples.begin(), samples.end());
  return samples[samples.size() / 2];
}

double copy_bandwidth(int device) {
  constexpr size_t kBytes = size_t{256} << 20, kPiece = size_t{1} << 20;
  const support::Stream stream(device);
  const support::Memory from = support::allocate(device, kBytes);
  const support::Memory to = support::allocate(device, kBytes);
  if (device != GDN_DEVICE_CPU) {
    return 2 * kBytes /
           median_seconds(stream, [&] { stream.enqueue_copy(to.get(), from.get(), kBytes); });
  }
  std::memset(from.get(), 1, kBytes);  // untouched pages would all be one cached page of zeros
  return 2 * kBytes / median_seconds(stream, [&] {
#pragma omp parallel for
           for (size_t at = 0; at < kBytes; at += kPiece) {
             std::memcpy(to.get() + at, from.get() + at, kPiece);
           }
         });
}

double cpu_arithmetic_rate() {
  double operations = 0;
  const double seconds = median_seconds(support::Stream(GDN_DEVICE_CPU), [&] {
    double sum = 0;
#pragma omp parallel reduction(+ : sum)
    sum += widest_chains();
    operations = sum;
  });
  return operations / seconds;
}

}  // namespace gdn::tool
