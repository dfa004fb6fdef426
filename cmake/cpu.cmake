# The CPU back end of the target `chanwise`: its kernels, once for each instruction set, and its threads.

# The loops around the kernels, and the copies, which the compiler vectorises.
add_library(chanwise_cpu OBJECT ${cpu_sources})
compile_in_parts(chanwise_cpu)
target_include_directories(chanwise_cpu PRIVATE include src)
target_compile_options(chanwise_cpu PRIVATE $<$<CONFIG:Release>:-O3>)
target_sources(chanwise PRIVATE $<TARGET_OBJECTS:chanwise_cpu>)

# Optimised in every build type, because only inlining keeps one set's code out of the symbols that all files share.
function(add_vector_target name)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*/target.cpp)
  add_library(chanwise_${name} OBJECT ${sources})
  set_target_properties(chanwise_${name} PROPERTIES UNITY_BUILD ${CHANWISE_UNITY})
  target_include_directories(chanwise_${name} PRIVATE include src)
  target_compile_definitions(chanwise_${name} PRIVATE CHANWISE_TARGET=${name})
  target_compile_options(chanwise_${name} PRIVATE -O2 -ffp-contract=fast ${ARGN})
  # Newer releases would split some multiply-adds in two, and a result's bits would then depend on its block.
  target_compile_options(chanwise_${name} PRIVATE $<$<CXX_COMPILER_ID:GNU>:--param=avoid-fma-max-bits=0>)
  target_sources(chanwise PRIVATE $<TARGET_OBJECTS:chanwise_${name}>)
endfunction()

add_vector_target(baseline)
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_vector_target(avx2 -mavx2 -mfma -mf16c)
  add_vector_target(avx512 -mavx512f -mavx512vl -mavx512bw -mavx512dq -mfma -mf16c)
endif()

find_package(OpenMP)
if(OpenMP_CXX_FOUND)
  set_property(SOURCE src/runtime/cpu/threads.cpp PROPERTY COMPILE_OPTIONS ${OpenMP_CXX_FLAGS})
  target_link_libraries(chanwise PRIVATE $<LINK_ONLY:OpenMP::OpenMP_CXX>)
else()
  message(WARNING "This compiler has no OpenMP, so outside PyTorch the CPU kernels will use one thread.")
endif()
