# What `cmake --install` gives: the libraries, their headers, and the files for find_package and pkg-config.
include(CMakePackageConfigHelpers)

configure_file(cmake/chanwiseConfig.cmake.in chanwiseConfig.cmake @ONLY)
write_basic_package_version_file(chanwiseConfigVersion.cmake COMPATIBILITY AnyNewerVersion)

# The shared libraries, below these two folders. The other arguments go to each install().
function(install_shared name library_folder include_folder)
  cmake_path(ABSOLUTE_PATH library_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE libraries)
  cmake_path(ABSOLUTE_PATH include_folder BASE_DIRECTORY ${CMAKE_INSTALL_PREFIX} OUTPUT_VARIABLE headers)
  cmake_path(RELATIVE_PATH headers BASE_DIRECTORY ${libraries})
  configure_file(cmake/chanwise.pc.in ${name}/chanwise.pc @ONLY)
  install(TARGETS chanwise_c chanwise_torch EXPORT ${name} LIBRARY DESTINATION ${library_folder} ${ARGN}
          INCLUDES DESTINATION ${include_folder})
  install(EXPORT ${name} FILE chanwiseCTargets.cmake NAMESPACE chanwise:: DESTINATION ${library_folder}/cmake/chanwise
          ${ARGN})
  install(FILES include/chanwise/chanwise.h include/chanwise/torch.h DESTINATION ${include_folder}/chanwise ${ARGN})
  install(FILES ${PROJECT_BINARY_DIR}/${name}/chanwise.pc DESTINATION ${library_folder}/pkgconfig ${ARGN})
  install(FILES ${PROJECT_BINARY_DIR}/chanwiseConfig.cmake ${PROJECT_BINARY_DIR}/chanwiseConfigVersion.cmake
          DESTINATION ${library_folder}/cmake/chanwise ${ARGN})
endfunction()

# A wheel has those inside the package. Its build folder installs all the rest with `--component cpp`.
set(component COMPONENT cpp)
if(SKBUILD)
  install_shared(wheel chanwise/lib chanwise/include)
  list(APPEND component EXCLUDE_FROM_ALL)
else()
  # A wheel cannot hold the link.
  set_property(TARGET chanwise_c chanwise_torch PROPERTY SOVERSION ${PROJECT_VERSION_MAJOR})
endif()

install_shared(system ${CMAKE_INSTALL_LIBDIR} ${CMAKE_INSTALL_INCLUDEDIR} ${component})
install(TARGETS chanwise EXPORT chanwiseTargets ARCHIVE ${component})
install(DIRECTORY include/chanwise TYPE INCLUDE ${component})
install(EXPORT chanwiseTargets NAMESPACE chanwise:: DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/chanwise ${component})
