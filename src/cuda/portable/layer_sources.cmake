target_sources(gdn_cuda PRIVATE
  ${CMAKE_CURRENT_LIST_DIR}/conv.cu)
