find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS cpp/*.cpp)
add_executable(chanwise_tests ${test_sources})
target_include_directories(chanwise_tests PRIVATE .)
target_link_libraries(chanwise_tests PRIVATE chanwise GTest::gtest_main GTest::gmock)
add_test(NAME chanwise_tests COMMAND chanwise_tests)
