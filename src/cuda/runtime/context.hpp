#pragma once

namespace gdn::cuda {

// How many of a device's multiprocessors the current context may use. A green context has only
// some.
int multiprocessors_of_context(int device);

}  // namespace gdn::cuda
