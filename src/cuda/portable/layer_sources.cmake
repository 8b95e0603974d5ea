target_sources(gdn_cuda PRIVATE
  ${CMAKE_CURRENT_LIST_DIR}/conv.cu
  ${CMAKE_CURRENT_LIST_DIR}/conv_backward.cu
  ${CMAKE_CURRENT_LIST_DIR}/layer_sums.cu
  ${CMAKE_CURRENT_LIST_DIR}/norm.cu)
