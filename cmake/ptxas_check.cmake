# Makes these CUDA sources fail to build if ptxas spills registers, for any architecture.
function(gdn_check_spills)
  set_property(SOURCE ${ARGN} APPEND PROPERTY COMPILE_OPTIONS
               -Xptxas=--warn-on-spills,--warning-as-error)
endfunction()

# Makes a target's CUDA code fail to build if ptxas spills registers, uses local memory, serialises
# wgmma or ignores setmaxnreg. No test of results would notice the first three.
function(gdn_check_ptxas target)
  set(flags --warn-on-spills,--warn-on-local-memory-usage,--warning-as-error)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=${flags}>")
  set(launcher sh ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/fail_on_ptxas_notes.sh
               ${CMAKE_CUDA_COMPILER_LAUNCHER})
  set_target_properties(${target} PROPERTIES CUDA_COMPILER_LAUNCHER "${launcher}")
endfunction()
