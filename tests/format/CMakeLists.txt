add_executable(format_test checkpoint_test.cc file_tree_test.cc parser_test.cc)
target_link_libraries(format_test PRIVATE gpumemd_format GTest::gtest_main)
add_test(NAME format COMMAND format_test)
