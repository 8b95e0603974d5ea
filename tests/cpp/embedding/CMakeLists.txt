# A project that takes gated-delta in through add_subdirectory.
cmake_minimum_required(VERSION 3.25)
project(embedding LANGUAGES CXX)

add_subdirectory(../../.. gated_delta)
add_executable(forward ../../../examples/forward.cpp)
target_link_libraries(forward PRIVATE gated_delta::gated_delta)
