add_executable(format_test checkpoint_test.cc file_tree_test.cc parser_test.cc)
target_link_libraries(format_test PRIVATE gpumemd_common gpumemd_format GTest::gtest_main)
add_gtest(format format_test)
