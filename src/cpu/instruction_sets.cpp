#include "cpu/instruction_sets.hpp"

#include <cstdlib>
#include <span>
#include <string>
#include <string_view>

#include "core/error.hpp"

namespace gdn::cpu {
namespace {

// Narrowest first. A CPU that has one has all before it.
constexpr InstructionSet kBuilt[] = {
    {"baseline", "CPU kernels with 128-bit baseline vectors", &baseline::kKernels},
#ifdef __x86_64__
    {"avx2", "CPU kernels with AVX2", &avx2::kKernels},
    {"avx512", "CPU kernels with AVX-512", &avx512::kKernels},
#endif
};

size_t count_supported() {
#ifdef __x86_64__
  // Every CPU with both of these also has F16C.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? 3 : 2;
#else
  return 1;
#endif
}

}  // namespace

const InstructionSet& choose_instruction_set() {
  const std::span supported(kBuilt, count_supported());
  const char* requested = std::getenv("GDN_CPU_ISA");
  if (requested == nullptr || *requested == '\0') return supported.back();
  for (const InstructionSet& set : supported) {
    if (std::string_view(requested) == set.name) return set;
  }
  std::string names;
  for (const InstructionSet& set : supported) names.append(" ").append(set.name);
  reject("GDN_CPU_ISA", "got \"", requested, "\", expected one that this CPU has:", names);
}

}  // namespace gdn::cpu
