find_package(GTest REQUIRED)

add_executable(gdn_tests
  backward_numerics_test.cpp
  backward_packing_test.cpp
  backward_test.cpp
  c_api_test.cpp
  channel_gates_test.cpp
  conformance.cpp
  cost_model_test.cpp
  cpp_api_test.cpp
  cpu_test.cpp
  decode_test.cpp
  float_formats_test.cpp
  forward_test.cpp
  gpu_test.cpp
  judge_test.cpp
  layer_test.cpp
  long_sequence_test.cpp
  mix_test.cpp
  numerics_test.cpp
  packing_test.cpp
  pools_test.cpp
  random_case.cpp
  recurrent_test.cpp
  saved_size_test.cpp
  schedule_test.cpp
  speculation_test.cpp
  stages_test.cpp
  validation_test.cpp)
# The time goes into the library and the oracle, so optimising the tests only slows the build.
target_compile_options(gdn_tests PRIVATE $<IF:$<BOOL:${GDN_SANITIZE}>,-O0,-O1>)
target_compile_definitions(gdn_tests PRIVATE GDN_VERSION="${PROJECT_VERSION}")
set_source_files_properties(saved_size_test.cpp PROPERTIES
  COMPILE_DEFINITIONS GDN_SAVED_SIZES="${PROJECT_SOURCE_DIR}/tests/saved_sizes.txt")
target_link_libraries(gdn_tests PRIVATE gdn_harness GTest::gtest_main)
add_test(NAME conformance COMMAND gdn_tests --gtest_brief=1)
add_test(NAME hopper_first_call_of_a_process
         COMMAND gdn_tests --gtest_filter=OnGpu.LargeRaggedBatch*/hopper)
set_tests_properties(hopper_first_call_of_a_process PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)

add_test(NAME example_c COMMAND forward_c)
add_test(NAME example_cpp COMMAND forward_cpp)
add_test(NAME example_continuous_batching COMMAND continuous_batching)
set_tests_properties(example_c PROPERTIES PASS_REGULAR_EXPRESSION "^o = 4.000, 6.000 on cpu\n$")
set_tests_properties(example_cpp PROPERTIES PASS_REGULAR_EXPRESSION "^o = 3.000\n$")

if(GDN_BUILD_TOOLS)
  foreach(command info check bench)
    add_test(NAME gdn_${command} COMMAND gdn ${command})
  endforeach()

  # A report goes on after calls that fail, and gives their reason.
  add_test(NAME gdn_report_of_failures COMMAND gdn report)
  set_tests_properties(gdn_report_of_failures PROPERTIES
    ENVIRONMENT "GDN_CPU_ISA=abacus;CUDA_VISIBLE_DEVICES=-1"
    PASS_REGULAR_EXPRESSION
      "GDN_CPU_ISA=abacus.*chunk_fwd_o +FAILED.*got \"abacus\".*0 right, 0 wrong, [1-9][0-9]* failed.*FAILED: ")

  # gdn info says why it has no GPU.
  add_test(NAME gdn_info_without_a_gpu COMMAND gdn info)
  if(GDN_WITH_CUDA)
    add_library(old_driver MODULE old_driver.cpp)
    set_target_properties(old_driver PROPERTIES
      OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY old_driver)
    set_tests_properties(gdn_info_without_a_gpu PROPERTIES
      ENVIRONMENT_MODIFICATION LD_LIBRARY_PATH=path_list_prepend:$<TARGET_FILE_DIR:old_driver>
      PASS_REGULAR_EXPRESSION
        "on a driver for CUDA 11.8.*driver is too old: it supports CUDA 11.8.*Update the driver")
  else()
    set_tests_properties(gdn_info_without_a_gpu PROPERTIES
      PASS_REGULAR_EXPRESSION "has no CUDA: .*uild it again")
  endif()
endif()

# A sanitized library has extra symbols, and only sanitized programs can load it.
if(GDN_SANITIZE)
  return()
endif()

function(gdn_add_symbol_test name files allowed)
  add_test(NAME ${name}
           COMMAND ${CMAKE_COMMAND} -DNM=${CMAKE_NM} -DFILES=${files} -DALLOWED=${allowed}
                   -DFLAGS=${ARGN} -P ${CMAKE_CURRENT_SOURCE_DIR}/check_symbols.cmake)
endfunction()

gdn_add_symbol_test(exports_only_the_c_interface $<TARGET_FILE:gated_delta> "^gdn_" --dynamic)
foreach(isa avx2 avx512)
  if(TARGET gdn_cpu_${isa})
    gdn_add_symbol_test(${isa}_code_stays_in_its_namespace $<TARGET_OBJECTS:gdn_cpu_${isa}>
                        "3gdn3cpu[0-9]${isa}|personality")
  endif()
endforeach()

set(prefix ${CMAKE_CURRENT_BINARY_DIR}/installed)
add_test(NAME install COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME find_package
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${PROJECT_SOURCE_DIR}/examples
                 ${CMAKE_CURRENT_BINARY_DIR}/find_package --build-generator ${CMAKE_GENERATOR}
                 --build-options -DCMAKE_PREFIX_PATH=${prefix} --test-command forward_cpp)
set_tests_properties(install PROPERTIES FIXTURES_SETUP installed)
set_tests_properties(find_package PROPERTIES FIXTURES_REQUIRED installed)
add_test(NAME add_subdirectory
         COMMAND ${CMAKE_CTEST_COMMAND} --build-and-test ${CMAKE_CURRENT_SOURCE_DIR}/embedding
                 ${CMAKE_CURRENT_BINARY_DIR}/embedding --build-generator ${CMAKE_GENERATOR}
                 --build-options -DGDN_CUDA=OFF --test-command forward)
