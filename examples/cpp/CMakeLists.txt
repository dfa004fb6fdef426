# A project of its own, which uses an installed chanwise. docs/c/cpp.md has the commands.
cmake_minimum_required(VERSION 3.24)
project(chanwise_examples LANGUAGES CXX)

find_package(chanwise 0.1 REQUIRED)

add_executable(on_threads on_threads.cpp)
target_link_libraries(on_threads PRIVATE chanwise::chanwise)

# chanwise needs no toolkit, but a program that allocates device memory does.
find_package(CUDAToolkit QUIET)
if(CUDAToolkit_FOUND)
  add_executable(on_stream on_stream.cpp)
  target_link_libraries(on_stream PRIVATE chanwise::chanwise CUDA::cuda_driver)
endif()
