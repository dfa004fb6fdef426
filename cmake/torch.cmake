# The adapter for PyTorch. It finds libtorch's functions at run time, so building it needs no PyTorch.
file(GLOB torch_sources CONFIGURE_DEPENDS adapters/torch/*.cpp)
add_library(chanwise_torch_adapter OBJECT ${torch_sources})
compile_in_parts(chanwise_torch_adapter)
set_target_properties(chanwise_torch_adapter PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(chanwise_torch_adapter PUBLIC adapters)
target_link_libraries(chanwise_torch_adapter PUBLIC chanwise)

# The same for programs without Python. They need call none of its functions, so the linker must be told to keep it.
add_library(chanwise_torch SHARED adapters/libtorch/library.cpp)
add_library(chanwise::torch ALIAS chanwise_torch)
set_target_properties(chanwise_torch PROPERTIES EXPORT_NAME torch)
target_include_directories(chanwise_torch PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(chanwise_torch PRIVATE chanwise_torch_adapter)
# PyTorch keeps its kernels for the rest of the process, hence nodelete.
target_link_options(chanwise_torch PRIVATE LINKER:--version-script=${PROJECT_BINARY_DIR}/exports.map LINKER:-z,nodelete
                                   INTERFACE LINKER:--no-as-needed)
