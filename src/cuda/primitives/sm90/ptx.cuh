// The instructions of sm_90a that the kernels use: wgmma, TMA, mbarriers and stmatrix.
// cuda::ptx serves only for those that it had in CUDA 12.4, the oldest toolkit.
#pragma once

#include <cuda.h>

#include <cuda/ptx>

#include "cuda/primitives/frag16.cuh"

namespace gdn::cuda::hopper {

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

// True in one lane of a converged warp, always the same one.
__device__ __forceinline__ bool is_elected() {
  uint32_t elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected != 0;
}

// Orders this thread's writes to shared memory before later reads by wgmma and TMA.
__device__ __forceinline__ void publish_to_async_units() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// Orders this thread's ordinary accesses to device memory and TMA's.
__device__ __forceinline__ void order_async_accesses_to_global() {
  asm volatile("fence.proxy.async.global;" ::: "memory");
}

__device__ __forceinline__ int load_acquiring(const int& flag) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(&flag) : "memory");
  return value;
}

__device__ __forceinline__ void store_releasing(int& flag, int value) {
  asm volatile("st.release.gpu.s32 [%0], %1;" ::"l"(&flag), "r"(value) : "memory");
}

// Counts arrivals and copied bytes; each time both are complete, its phase flips.
class Barrier {
 public:
  __device__ __forceinline__ void init(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(shared_address(&state_)), "r"(arrivals)
                 : "memory");
  }
  __device__ __forceinline__ void arrive() { ::cuda::ptx::mbarrier_arrive(&state_); }
  // In place of that many threads.
  __device__ __forceinline__ void arrive_for(uint32_t threads) {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0], %1;" ::"r"(shared_address(&state_)),
                 "r"(threads)
                 : "memory");
  }
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    ::cuda::ptx::mbarrier_arrive_expect_tx(::cuda::ptx::sem_release, ::cuda::ptx::scope_cta,
                                           ::cuda::ptx::space_shared, &state_, bytes);
  }
  // More bytes for this phase, without an arrival.
  __device__ __forceinline__ void expect(uint32_t bytes) {
    asm volatile(
        "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(shared_address(&state_)),
        "r"(bytes)
        : "memory");
  }
  __device__ __forceinline__ bool is_over(uint32_t parity) {
    return ::cuda::ptx::mbarrier_test_wait_parity(&state_, parity);
  }
  // Returns once the phase with this parity is over. Parity 1 is over from the start.
  __device__ __forceinline__ void wait(uint32_t parity) {
    while (!::cuda::ptx::mbarrier_try_wait_parity(&state_, parity)) {
    }
  }
  // This phase also lasts until the thread's earlier copy_word_async() are done.
  __device__ __forceinline__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(shared_address(&state_))
                 : "memory");
  }

 private:
  uint64_t state_;
};

// Starts a copy of one word to shared memory. Only the first `bytes` are read; the rest are zero.
__device__ __forceinline__ void copy_word_async(uint32_t& target, const void* source, int bytes) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(&target)),
               "l"(source), "r"(bytes)
               : "memory");
}

template <bool kTranspose>
__device__ __forceinline__ void store_matrices(uint32_t address, const uint32_t (&r)[4]) {
#define GDN_STMATRIX(modifier)                                                                \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 [%0], {%1, %2, %3, %4};" \
               :                                                                              \
               : "r"(address), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])                     \
               : "memory")
  if constexpr (kTranspose) {
    GDN_STMATRIX(".trans");
  } else {
    GDN_STMATRIX("");
  }
#undef GDN_STMATRIX
}

// What createpolicy gives for all of a copy's lines in L2.
inline constexpr uint64_t kEvictNormally = 0x1000000000000000;
inline constexpr uint64_t kEvictFirst = 0x12F0000000000000;

struct Coordinates {
  int at[5];
};

#define GDN_COORDINATES(c) "r"(c.at[0]), "r"(c.at[1]), "r"(c.at[2]), "r"(c.at[3]), "r"(c.at[4])

__device__ __forceinline__ void load_box(void* target, const CUtensorMap& map, const Coordinates& c,
                                         Barrier& done, uint64_t policy = kEvictNormally) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%3, %4, %5, %6, %7}], [%2], %8;" ::"r"(shared_address(target)),
      "l"(&map), "r"(shared_address(&done)), GDN_COORDINATES(c), "l"(policy)
      : "memory");
}

__device__ __forceinline__ void prefetch_box(const CUtensorMap& map, const Coordinates& c) {
  asm volatile("cp.async.bulk.prefetch.tensor.5d.L2.global [%0, {%1, %2, %3, %4, %5}];" ::"l"(&map),
               GDN_COORDINATES(c));
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, const Coordinates& c,
                                          const void* source, uint64_t policy = kEvictNormally) {
  asm volatile(
      "cp.async.bulk.tensor.5d.global.shared::cta.bulk_group.L2::cache_hint"
      " [%0, {%2, %3, %4, %5, %6}], [%1], %7;" ::"l"(&map),
      "r"(shared_address(source)), GDN_COORDINATES(c), "l"(policy)
      : "memory");
}

#undef GDN_COORDINATES

// Returns once this thread's stores have read their sources.
__device__ __forceinline__ void wait_until_stores_have_read() {
  asm volatile("cp.async.bulk.commit_group;");
  asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory");
}

// Returns once this thread's stores have reached device memory.
__device__ __forceinline__ void wait_until_stores_are_done() {
  asm volatile("cp.async.bulk.commit_group;");
  asm volatile("cp.async.bulk.wait_group 0;" ::: "memory");
}

__device__ __forceinline__ void load_bytes(void* target, const void* source, uint32_t bytes,
                                           Barrier& done) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(target)),
      "l"(__cvta_generic_to_global(source)), "r"(bytes), "r"(shared_address(&done))
      : "memory");
}

__device__ __forceinline__ void store_bytes(void* target, const void* source, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(
                   __cvta_generic_to_global(target)),
               "r"(shared_address(source)), "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ __forceinline__ void wgmma_fence() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <int kGroupsLeft>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kGroupsLeft) : "memory");
}

#define GDN_BLOCK(b)                                                                  \
  "+f"(b.x[0]), "+f"(b.x[1]), "+f"(b.x[2]), "+f"(b.x[3]), "+f"(b.x[4]), "+f"(b.x[5]), \
      "+f"(b.x[6]), "+f"(b.x[7])
#define GDN_FOUR_BLOCKS(d, i) \
  GDN_BLOCK(d[i]), GDN_BLOCK(d[i + 1]), GDN_BLOCK(d[i + 2]), GDN_BLOCK(d[i + 3])
#define GDN_LEFT(a) "r"(a.plane[0][0]), "r"(a.plane[0][1]), "r"(a.plane[0][2]), "r"(a.plane[0][3])
#define GDN_FIRST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define GDN_FIRST_32 \
  GDN_FIRST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define GDN_SECOND_32                                                                     \
  "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, %48, " \
  "%49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define GDN_WGMMA(shape, operands, ...)                                                           \
  if constexpr (std::is_same_v<P, Float16>) {                                                     \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 " operands : __VA_ARGS__);   \
  } else {                                                                                        \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.bf16.bf16 " operands : __VA_ARGS__); \
  }

// d (64 x 16 N) = a (64 x 16) b, plus d if kAdd. Each warp holds 16 rows of d and a. `b` describes
// a matrix in shared memory, and the sum runs over 16 of its rows if kOverRows, or else of its
// columns.
template <bool kAdd, bool kOverRows, class P, int N>
__device__ __forceinline__ void wgmma(Frag16 (&d)[N], const Left<P>& a, uint64_t b) {
  if constexpr (N == 1) {
    GDN_WGMMA("m64n16k16",
              "{%0, %1, %2, %3, %4, %5, %6, %7}, {%8, %9, %10, %11}, %12, %13, 1, 1, %14;",
              GDN_BLOCK(d[0])
              : GDN_LEFT(a), "l"(b), "n"(int{kAdd}), "n"(int{kOverRows}))
  } else if constexpr (N == 2) {
    GDN_WGMMA("m64n32k16", "{" GDN_FIRST_16 "}, {%16, %17, %18, %19}, %20, %21, 1, 1, %22;",
              GDN_BLOCK(d[0]), GDN_BLOCK(d[1])
              : GDN_LEFT(a), "l"(b), "n"(int{kAdd}), "n"(int{kOverRows}))
  } else if constexpr (N == 4) {
    GDN_WGMMA("m64n64k16", "{" GDN_FIRST_32 "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;",
              GDN_FOUR_BLOCKS(d, 0)
              : GDN_LEFT(a), "l"(b), "n"(int{kAdd}), "n"(int{kOverRows}))
  } else {
    static_assert(N == 8);
    GDN_WGMMA("m64n128k16",
              "{" GDN_FIRST_32 ", " GDN_SECOND_32 "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;",
              GDN_FOUR_BLOCKS(d, 0), GDN_FOUR_BLOCKS(d, 4)
              : GDN_LEFT(a), "l"(b), "n"(int{kAdd}), "n"(int{kOverRows}))
  }
}

// The same with a in shared memory too.
template <bool kAdd, bool kOverRowsOfA, bool kOverRowsOfB, class P, int N>
__device__ __forceinline__ void wgmma(Frag16 (&d)[N], uint64_t a, uint64_t b) {
#define GDN_INPUTS "l"(a), "l"(b), "n"(int{kAdd}), "n"(int{kOverRowsOfA}), "n"(int{kOverRowsOfB})
  if constexpr (N == 2) {
    GDN_WGMMA("m64n32k16", "{" GDN_FIRST_16 "}, %16, %17, %18, 1, 1, %19, %20;", GDN_BLOCK(d[0]),
              GDN_BLOCK(d[1])
              : GDN_INPUTS)
  } else if constexpr (N == 4) {
    GDN_WGMMA("m64n64k16", "{" GDN_FIRST_32 "}, %32, %33, %34, 1, 1, %35, %36;",
              GDN_FOUR_BLOCKS(d, 0)
              : GDN_INPUTS)
  } else {
    static_assert(N == 8);
    GDN_WGMMA("m64n128k16", "{" GDN_FIRST_32 ", " GDN_SECOND_32 "}, %64, %65, %66, 1, 1, %67, %68;",
              GDN_FOUR_BLOCKS(d, 0), GDN_FOUR_BLOCKS(d, 4)
              : GDN_INPUTS)
  }
#undef GDN_INPUTS
}

#undef GDN_WGMMA
#undef GDN_SECOND_32
#undef GDN_FIRST_32
#undef GDN_FIRST_16
#undef GDN_LEFT
#undef GDN_FOUR_BLOCKS
#undef GDN_BLOCK

}  // namespace gdn::cuda::hopper
