# A project of its own, which uses an installed chanwise. docs/c/c.md has the commands.
cmake_minimum_required(VERSION 3.24)
project(chanwise_c_example LANGUAGES C)

find_package(chanwise 0.1 REQUIRED)

add_executable(blur blur.c)
target_link_libraries(blur PRIVATE chanwise::c)
