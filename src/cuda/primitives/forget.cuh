#pragma once

namespace gdn::cuda {

// Makes the compiler drop whatever it has derived from an index. It would otherwise multiply the
// index by every stride ahead of a loop, and spill the products where registers are short.
__device__ __forceinline__ void forget(int& index) { asm volatile("" : "+r"(index)); }

}  // namespace gdn::cuda
