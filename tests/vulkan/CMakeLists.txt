add_executable(vulkan_test validation_test.cc windows_test.cc)
target_include_directories(vulkan_test SYSTEM PRIVATE ${GPUMEMD_VULKAN_INCLUDE_DIR})
target_link_libraries(vulkan_test PRIVATE gpumemd_device GTest::gtest_main)
add_gtest(vulkan vulkan_test ENVIRONMENT ${lavapipe_environment})
