find_package(GTest REQUIRED)

add_executable(gdn_tests
  conformance.cpp
  forward_test.cpp
  gpu_test.cpp
  long_sequence_test.cpp
  numerics_test.cpp
  packing_test.cpp
  random_case.cpp
  stages_test.cpp)
# The time goes into the library and the oracle, so optimising the tests only slows the build.
target_compile_options(gdn_tests PRIVATE -O1)
target_link_libraries(gdn_tests PRIVATE gdn_support GTest::gtest_main)
add_test(NAME conformance COMMAND gdn_tests --gtest_brief=1)
