# Most of a small file's compile time goes to the standard library's headers and templates. So the files of a part are
# compiled as one, and must not define a name twice, even in unnamed namespaces. A part is a folder of src/, an
# operator, an algorithm of depthwise convolution, or an adapter. A description stands alone, as it must precede its uses.
option(CHANWISE_UNITY "Compile the files of each part as one" ON)

function(compile_in_parts target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${CHANWISE_UNITY} UNITY_BUILD_MODE GROUP)
  # It takes each included file for a header.
  target_compile_options(${target} PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
  get_target_property(sources ${target} SOURCES)
  foreach(source ${sources})
    string(REPLACE ${PROJECT_SOURCE_DIR}/ "" path ${source})
    if(NOT path MATCHES /description.cpp$ AND path MATCHES "^((src/ops/depthwise/|src/ops/shared/|src/ops/|[a-z]+/)[^/]+)/")
      string(MAKE_C_IDENTIFIER ${CMAKE_MATCH_1} part)
      set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${part})
    endif()
  endforeach()
endfunction()
