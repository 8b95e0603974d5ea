#pragma once

namespace gdn::cuda::hopper {

enum class Pass {
  kForward,
  kSaving,   // forward, and it fills the saved layout
  kReverse,  // the state's gradient, from a sequence's last chunk to its first
};

}  // namespace gdn::cuda::hopper
