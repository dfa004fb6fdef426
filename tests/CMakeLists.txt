find_package(GTest REQUIRED)

file(GLOB emulator_sources CONFIGURE_DEPENDS emulator/*.cpp)
# Not an archive, from which the linker would drop the functions that only kernels call.
add_library(chanwise_emulator OBJECT ${emulator_sources})
compile_in_parts(chanwise_emulator)
target_include_directories(chanwise_emulator PUBLIC .)
target_link_libraries(chanwise_emulator PUBLIC chanwise)
# The kernels that it loads call back into the executable, which nothing else can interpose.
target_link_options(chanwise_emulator INTERFACE -rdynamic)
target_compile_options(chanwise_emulator PRIVATE -fno-semantic-interposition -ftls-model=initial-exec)
set_property(
  SOURCE emulator/compiler.cpp
  PROPERTY COMPILE_DEFINITIONS CHANWISE_COMPILER="${CMAKE_CXX_COMPILER}" CHANWISE_ROOT="${PROJECT_SOURCE_DIR}"
           CHANWISE_KERNEL_CACHE="${CMAKE_CURRENT_BINARY_DIR}/emulated_kernels")

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(chanwise_tests ${test_sources})
target_link_libraries(chanwise_tests PRIVATE chanwise_emulator chanwise::c GTest::gtest_main GTest::gmock)
set_property(SOURCE cpp/c_test.cpp PROPERTY COMPILE_DEFINITIONS PROJECT_VERSION="${PROJECT_VERSION}")
# The tests spend their time in the library and the emulator, and GoogleTest's macros are slow to optimise.
target_compile_options(chanwise_tests PRIVATE -Og)
target_precompile_headers(chanwise_tests PRIVATE <gmock/gmock.h> <filesystem> <random> <ranges>)
add_test(NAME chanwise_tests COMMAND chanwise_tests)
