# What `cmake --install` gives: the library, its public headers, and the files for find_package(chanwise).
include(CMakePackageConfigHelpers)

# A wheel has no use for them. Its build folder still installs them on request, with `--component cpp`.
set(component COMPONENT cpp)
if(SKBUILD)
  list(APPEND component EXCLUDE_FROM_ALL)
endif()
set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/chanwise)

configure_file(cmake/chanwiseConfig.cmake.in chanwiseConfig.cmake @ONLY)
write_basic_package_version_file(chanwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS chanwise EXPORT chanwiseTargets ARCHIVE ${component})
install(DIRECTORY include/chanwise TYPE INCLUDE ${component})
install(EXPORT chanwiseTargets NAMESPACE chanwise:: DESTINATION ${package_folder} ${component})
install(FILES ${PROJECT_BINARY_DIR}/chanwiseConfig.cmake ${PROJECT_BINARY_DIR}/chanwiseConfigVersion.cmake
        DESTINATION ${package_folder} ${component})
