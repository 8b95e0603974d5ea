#pragma once

#include <cstdint>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace gdn::cpu {

// While it lives, this thread rounds to nearest, traps on nothing, and flushes denormals to zero.
// A decaying state passes through the denormals, where many CPUs are a hundred times slower.
class KernelFloatMode {
 public:
  KernelFloatMode() : callers_(read()) { write(kMode); }
  ~KernelFloatMode() { write(callers_); }
  KernelFloatMode(const KernelFloatMode&) = delete;
  KernelFloatMode& operator=(const KernelFloatMode&) = delete;

 private:
#if defined(__x86_64__)
  static constexpr uint64_t kMode = 0x9FC0;  // MXCSR: FTZ, DAZ and every exception masked
  static uint64_t read() { return _mm_getcsr(); }
  static void write(uint64_t mode) { _mm_setcsr(static_cast<uint32_t>(mode)); }
#elif defined(__aarch64__)
  static constexpr uint64_t kMode = 1 << 24;  // FPCR: FZ
  static uint64_t read() {
    uint64_t mode = 0;
    asm volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
  }
  static void write(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode) : "memory"); }
#else
#error "gated-delta supports x86-64 and AArch64"
#endif

  uint64_t callers_;
};

}  // namespace gdn::cpu
