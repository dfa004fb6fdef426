# The Python extension, with the adapters for PyTorch and XLA.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module OPTIONAL_COMPONENTS Development.SABIModule)
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir OUTPUT_VARIABLE nanobind_ROOT
                OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB binding_sources CONFIGURE_DEPENDS python/*.cpp tensorflow/*.cpp xla/*.cpp)
nanobind_add_module(_core STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS NB_DOMAIN chanwise ${binding_sources})
target_link_libraries(_core PRIVATE chanwise_torch_adapter)
compile_in_parts(_core)
get_target_property(nanobind_library _core LINK_LIBRARIES)
list(FILTER nanobind_library INCLUDE REGEX ^nanobind)
set_target_properties(${nanobind_library} PROPERTIES UNITY_BUILD ${CHANWISE_UNITY} UNITY_BUILD_BATCH_SIZE 0)

# The stub goes beside the sources, where type checkers look.
set(stub ${PROJECT_SOURCE_DIR}/python/chanwise/_core.pyi)
add_custom_command(TARGET _core POST_BUILD COMMAND ${Python_EXECUTABLE} ${nanobind_ROOT}/../stubgen.py --quiet -m _core
                                                   -i $<TARGET_FILE_DIR:_core> -o ${stub})

install(TARGETS _core LIBRARY DESTINATION chanwise)
install(FILES ${stub} DESTINATION chanwise)
