# Builds within the gated-delta tree, or alone against an installed copy.
cmake_minimum_required(VERSION 3.25)
project(gated_delta_examples LANGUAGES C CXX)

if(PROJECT_IS_TOP_LEVEL)
  find_package(gated_delta REQUIRED)
endif()

add_executable(continuous_batching continuous_batching.cpp)
add_executable(forward_c forward.c)
add_executable(forward_cpp forward.cpp)
target_link_libraries(continuous_batching PRIVATE gated_delta::gated_delta)
target_link_libraries(forward_c PRIVATE gated_delta::gated_delta)
target_link_libraries(forward_cpp PRIVATE gated_delta::gated_delta)
