# Finds the third-party headers, in the wheels of the Python environment or else in a CUDA toolkit.
# Sets CUDA_INCLUDE_DIR.

find_package(Python COMPONENTS Interpreter)
if(Python_FOUND)
  # Not Python_SITELIB: pip puts the build requirements in a folder of their own.
  execute_process(COMMAND ${Python_EXECUTABLE} -c "import sys; print(*filter(None, sys.path), sep=';', end='')"
                  OUTPUT_VARIABLE python_path COMMAND_ERROR_IS_FATAL ANY)
endif()

# NO_CMAKE_PATH, as scikit-build-core lists the user's own site-packages there, whose wheels may be for an older CUDA.
function(find_header variable header package)
  find_path(${variable} ${header}
            HINTS ${python_path}
            PATHS ENV CUDA_HOME ENV CUDA_PATH /usr/local/cuda
            PATH_SUFFIXES ${ARGN}
            NO_CMAKE_PATH)
  if(NOT ${variable})
    message(FATAL_ERROR "${header} was not found. Run `pip install ${package}`, and name that environment's "
                        "interpreter with -DPython_EXECUTABLE=PATH; or name the header's folder with -D${variable}=PATH.")
  endif()
endfunction()

find_header(CUDA_INCLUDE_DIR cuda.h nvidia-cuda-runtime nvidia/cu13/include nvidia/cuda_runtime/include include)
