// One call from Python: its arguments as the C interface wants them, its workspace and its stream.
#pragma once

#include <tvm/ffi/any.h>
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>

#include <array>
#include <cstddef>
#include <cstdint>

#include "gated_delta/gated_delta.h"

namespace gdn::python {

// Python passes (plan_only, threads, backend), then the operation's inputs, outputs and options.
// Each of the functions from tensor() to flag() reads the next one; the pointers they return live
// as long as the Call.
class Call {
 public:
  explicit Call(tvm::ffi::PackedArgs packed);

  gdn_tensor* tensor();
  // A tensor of rank 1 to 4, with axes of length one put before its last until it has rank 4.
  const gdn_tensor* rows();
  const float* number();
  const int64_t* slot();
  int64_t integer();
  int32_t flag();

  // Runs the operation and returns None. With plan_only, runs nothing and returns
  // (back end, reason, workspace bytes, saved bytes).
  template <typename Args>
  tvm::ffi::Any finish(const Args& args,
                       gdn_status (*make_plan)(const Args*, const gdn_context*, gdn_plan*),
                       gdn_status (*run)(const Args*, const gdn_context*)) {
    // Planning validates the call a second time, and a run that lacks its workspace is refused
    // before it writes anything. So an operation that needed none last time tries without a plan.
    static thread_local bool needed_workspace = false;
    context_.stream = stream();
    if (!plan_only_ && !needed_workspace) {
      const gdn_status status = run(&args, &context_);
      if (status != GDN_INVALID_ARGUMENT) {
        check(status);
        return nullptr;
      }
    }
    gdn_plan plan{};
    plan.struct_size = sizeof(plan);
    check(make_plan(&args, &context_, &plan));
    if (plan_only_) {
      return describe(plan);
    }
    needed_workspace = plan.workspace_bytes > 0;
    adopt(plan);
    check(run(&args, &context_));
    return nullptr;
  }

 private:
  static constexpr size_t kMaxTensors = 20;

  static void check(gdn_status status);
  static tvm::ffi::Any describe(const gdn_plan& plan);

  tvm::ffi::AnyView next();
  // PyTorch's current one.
  void* stream() const;
  // Completes the context: the planned back end and a workspace.
  void adopt(const gdn_plan& plan);

  tvm::ffi::PackedArgs packed_;
  int next_ = 0;
  bool plan_only_ = false;
  gdn_context context_{};
  std::array<gdn_tensor, kMaxTensors> tensors_{};
  size_t tensor_count_ = 0;
  float number_ = 0;
  int64_t slot_ = 0;
  DLDevice device_{kDLCPU, 0};
  // Freed when the call returns, before its kernels end. PyTorch's allocator reuses a block only
  // on the stream that allocated it, which is the stream they run on.
  tvm::ffi::Tensor workspace_;
};

}  // namespace gdn::python
