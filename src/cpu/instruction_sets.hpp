#pragma once

#include "cpu/kernel_table.hpp"

namespace gdn::cpu {

struct InstructionSet {
  const char* name;
  const char* description;
  const KernelTable* kernels;
};

// The widest that this CPU has, or the one that GDN_CPU_ISA names. Throws if the CPU lacks that.
const InstructionSet& choose_instruction_set();

}  // namespace gdn::cpu
