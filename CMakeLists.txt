cmake_minimum_required(VERSION 3.24)
project(chanwise VERSION 0.1.0 LANGUAGES CXX)

option(CHANWISE_PYTHON "Build the Python extension" OFF)
option(CHANWISE_FUZZ "Build the fuzzers, which need Clang" OFF)
option(CHANWISE_TESTS "Build the C++ tests and the schedule sweep" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
string(REPLACE -O3 -O2 CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")  # cmake/cpu.cmake has the exception
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Werror=switch -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  add_compile_options(-Wno-restrict)  # It fires on a literal plus a std::string.
endif()

include(GNUInstallDirs)
include(cmake/unity.cmake)

# Kernels are compiled at run time, so their sources travel inside the library, with the headers that they share with
# their planners.
file(GLOB_RECURSE kernel_sources CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src
     src/*.cu src/*.cuh src/device/*.h src/*_parameters.h src/*/definition.h)
list(JOIN kernel_sources "," kernel_list)
list(TRANSFORM kernel_sources PREPEND src/)
add_custom_command(
  OUTPUT embedded_sources.cpp
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src -DFILES=${kernel_list} -DOUTPUT=embedded_sources.cpp -P
          ${PROJECT_SOURCE_DIR}/cmake/embed.cmake
  DEPENDS cmake/embed.cmake ${kernel_sources}
  VERBATIM)

file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER host_sources EXCLUDE REGEX /target.cpp$)
set(cpu_sources ${host_sources})
list(FILTER cpu_sources INCLUDE REGEX "/(vector/[a-z_]+|vector|move).cpp$")
list(REMOVE_ITEM host_sources ${cpu_sources})
add_library(chanwise STATIC ${host_sources} embedded_sources.cpp)
add_library(chanwise::chanwise ALIAS chanwise)
compile_in_parts(chanwise)
target_compile_features(chanwise PUBLIC cxx_std_20)
target_include_directories(chanwise PUBLIC "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include;${PROJECT_SOURCE_DIR}/src>"
                                           $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
find_package(Threads REQUIRED)
target_link_libraries(chanwise PUBLIC Threads::Threads ${CMAKE_DL_LIBS})
include(cmake/cpu.cmake)

# The C interface, as a shared library that exports nothing else.
add_library(chanwise_c SHARED adapters/c/chanwise.cpp)
add_library(chanwise::c ALIAS chanwise_c)
set_target_properties(chanwise_c PROPERTIES OUTPUT_NAME chanwise EXPORT_NAME c)
target_include_directories(chanwise_c PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(chanwise_c PRIVATE chanwise)
file(CONFIGURE OUTPUT exports.map CONTENT "{ global: chanwise_*; local: *; };")
target_link_options(chanwise_c PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map)

include(cmake/torch.cmake)
include(cmake/install.cmake)

if(CHANWISE_PYTHON)
  add_subdirectory(adapters)
endif()
file(GLOB fuzzers tests/fuzz/*.cpp)
if(CHANWISE_FUZZ)
  set(sanitize -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
  target_compile_options(chanwise PUBLIC ${sanitize})
  target_compile_options(chanwise_cpu PRIVATE ${sanitize})
  foreach(source ${fuzzers})
    cmake_path(GET source STEM name)
    add_executable(fuzz_${name} ${source})
    target_link_libraries(fuzz_${name} PRIVATE chanwise -fsanitize=fuzzer,address,undefined)
  endforeach()
endif()
if(CHANWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
  add_executable(chanwise_write_kernels tests/lint/write_kernels.cpp)
  target_include_directories(chanwise_write_kernels PRIVATE tests)
  target_link_libraries(chanwise_write_kernels PRIVATE chanwise)
  add_executable(chanwise_sweep bench/sweep.cpp)
  target_link_libraries(chanwise_sweep PRIVATE chanwise)
  # The tests build these elsewhere. This tells clang-tidy how to read them.
  find_package(Python COMPONENTS Interpreter)
  file(GLOB_RECURSE linted_sources examples/*.cpp tests/python/*.cpp)
  set(wheel_headers jaxlib/include nvidia/cu13/include torch/include triton/backends/amd/include)
  list(TRANSFORM wheel_headers PREPEND ${Python_SITELIB}/)
  add_library(chanwise_linted OBJECT EXCLUDE_FROM_ALL ${linted_sources} ${fuzzers})
  target_include_directories(chanwise_linted SYSTEM PRIVATE ${wheel_headers})
  target_include_directories(chanwise_linted PRIVATE adapters)
  target_link_libraries(chanwise_linted PRIVATE chanwise)
endif()
