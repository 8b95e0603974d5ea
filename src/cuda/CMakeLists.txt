# CMake learnt this flag in 3.25.2, one release after Debian 12's.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)

set(gdn_cuda_flags
  --Werror=all-warnings -Xcompiler=-Wall,-Wextra,-fvisibility=hidden -Xfatbin=-compress-all)

# The Hopper kernels use instructions that only sm_90a has, whatever else is being built.
add_library(gdn_hopper OBJECT
  hopper/backward.cu
  hopper/forward.cu
  hopper/gradients.cu
  hopper/plan.cu
  hopper/recurrence_bfloat16.cu
  hopper/recurrence_float16.cu
  hopper/recurrence_reverse_bfloat16.cu
  hopper/recurrence_reverse_float16.cu
  hopper/tensor_maps.cu)
set_target_properties(gdn_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
# Another nvcc release may allocate registers differently, which must not fail a user's build.
if(GDN_BUILD_TESTS)
  include(${PROJECT_SOURCE_DIR}/cmake/ptxas_check.cmake)
  gdn_check_ptxas(gdn_hopper)
endif()

add_library(gdn_cuda STATIC
  common/backward_epilogue.cu
  common/device.cpp
  portable/backward.cu
  portable/chunk_cumsum.cu
  portable/chunk_fwd_h.cu
  portable/chunk_fwd_o.cu
  portable/chunk_wy_matrix.cu
  portable/conv.cu
  portable/conv_backward.cu
  portable/forward.cu
  portable/forward_bfloat16.cu
  portable/forward_float16.cu
  portable/forward_split.cu
  portable/gate_sums.cu
  portable/layer_sums.cu
  portable/norm.cu
  portable/operand.cu
  portable/recompute_w_u.cu
  portable/recurrent.cu
  portable/reverse_scan.cu
  portable/segment_gradients.cu
  $<TARGET_OBJECTS:gdn_hopper>)
target_link_libraries(gdn_cuda PRIVATE CUDA::cudart_static)

foreach(target gdn_hopper gdn_cuda)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${gdn_cuda_flags}>")
endforeach()
