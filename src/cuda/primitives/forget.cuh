#pragma once

namespace gdn::cuda {

// Makes the compiler drop whatever it has derived from an index. It would otherwise multiply the
// index by every stride ahead of a loop, and spill the products where registers are short.
__device__ __forceinline__ void forget(int& index) { asm volatile("" : "+r"(index)); }

// The same for a kernel's parameters: no register holds them from an earlier use until this one.
template <class Params>
__device__ __forceinline__ const Params& read_anew(const Params& params) {
  int zero = 0;
  forget(zero);
  return (&params)[zero];
}

}  // namespace gdn::cuda
