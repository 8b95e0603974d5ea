# Installs the library, its headers, and the files that find_package(gated_delta) reads.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/gated_delta)
set(version_file ${PROJECT_BINARY_DIR}/gated_delta-config-version.cmake)
write_basic_package_version_file(${version_file} COMPATIBILITY SameMajorVersion)

install(TARGETS gated_delta EXPORT gated_delta)
install(DIRECTORY include/gated_delta TYPE INCLUDE)
install(EXPORT gated_delta NAMESPACE gated_delta:: FILE gated_delta-config.cmake
        DESTINATION ${package_dir})
install(FILES ${version_file} DESTINATION ${package_dir})
