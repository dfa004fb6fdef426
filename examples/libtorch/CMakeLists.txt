# A project of its own, which uses libtorch and an installed chanwise. docs/deploy/libtorch.md has the commands.
cmake_minimum_required(VERSION 3.24)
project(chanwise_libtorch_example LANGUAGES CXX)

find_package(chanwise 0.1 REQUIRED)
# find_package(Torch) works too, but asks for a CUDA toolkit, which running a package does not need.
find_path(LIBTORCH lib/libtorch.so REQUIRED DOC "libtorch's folder, or that of the Python package torch")

add_executable(run_package run_package.cpp)
target_compile_features(run_package PRIVATE cxx_std_20)
target_include_directories(run_package SYSTEM PRIVATE ${LIBTORCH}/include)
target_link_directories(run_package PRIVATE ${LIBTORCH}/lib)
target_link_libraries(run_package PRIVATE torch torch_cpu c10 chanwise::torch)
