# Every .cu and .cpp file below this folder is compiled. Those in a folder named sm90 use
# instructions that only sm_90a has, and without_hopper.cpp replaces them in a build without it.
file(GLOB_RECURSE portable_sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cu *.cpp)
set(hopper_sources ${portable_sources})
list(FILTER hopper_sources INCLUDE REGEX "(^|/)sm90/")
list(REMOVE_ITEM portable_sources ${hopper_sources} without_hopper.cpp)

set(CMAKE_CUDA_STANDARD 20)
# CMake learnt this flag in 3.25.2, one release after Debian 12's.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
# A parent project's flags must not add architectures to those chosen for each target.
string(REGEX REPLACE "(-gencode|--generate-code)[ =][^ ]+" "" CMAKE_CUDA_FLAGS "${CMAKE_CUDA_FLAGS}")

set(flags -Xcompiler=-Wall,-Wextra,-fvisibility=hidden -Xfatbin=-compress-all)
if(GDN_WERROR)
  list(PREPEND flags --Werror=all-warnings)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")

add_library(gdn_cuda STATIC ${portable_sources})
target_link_libraries(gdn_cuda PRIVATE CUDA::cudart_static)

if(GDN_WERROR)
  include(${PROJECT_SOURCE_DIR}/cmake/ptxas_check.cmake)
  set(unspilled_sources ${portable_sources})
  list(FILTER unspilled_sources INCLUDE REGEX "\\.cu$")
  if(90 IN_LIST gdn_capabilities)
    # On sm_90 alone, the reverse scans spill a few words.
    list(FILTER unspilled_sources EXCLUDE REGEX "/reverse\\.cu$")
  endif()
  gdn_check_spills(${unspilled_sources})
endif()

# Compiled in every build, so that it cannot fall behind backends.hpp unnoticed.
add_library(gdn_without_hopper OBJECT without_hopper.cpp)

if(90 IN_LIST gdn_capabilities)
  add_library(gdn_hopper OBJECT ${hopper_sources})
  set_target_properties(gdn_hopper PROPERTIES CUDA_ARCHITECTURES 90a-real)
  if(GDN_WERROR)
    gdn_check_ptxas(gdn_hopper)
  endif()
  target_sources(gdn_cuda PRIVATE $<TARGET_OBJECTS:gdn_hopper>)
else()
  target_sources(gdn_cuda PRIVATE $<TARGET_OBJECTS:gdn_without_hopper>)
endif()
