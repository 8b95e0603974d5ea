# What the gdn program and the tests share: device memory, test problems, and their judgement.
add_library(gdn_support STATIC
  backward_case.cpp call.cpp compare.cpp device.cpp forward_case.cpp placed_tensor.cpp random.cpp
  layer_case.cpp serving_case.cpp stage_case.cpp)
target_include_directories(gdn_support PUBLIC ..)
target_compile_options(gdn_support PRIVATE -fno-math-errno)
target_link_libraries(gdn_support PUBLIC gated_delta gdn_reference)
if(GDN_WITH_CUDA)
  target_link_libraries(gdn_support PRIVATE CUDA::cudart_static)
endif()
