add_executable(vulkan_test validation_test.cc windows_test.cc)
target_include_directories(vulkan_test SYSTEM PRIVATE ${GPUMEMD_VULKAN_INCLUDE_DIR})
target_link_libraries(vulkan_test PRIVATE gpumemd_device GTest::gtest_main)
add_gtest(vulkan vulkan_test ENVIRONMENT ${lavapipe_environment})

# For tests/programs/test_vulkan_hosts.py, which puts its folder in LD_LIBRARY_PATH.
find_library(VULKAN_LOADER NAMES libvulkan.so.1 HINTS ENV VULKAN_SDK PATH_SUFFIXES lib)
if(VULKAN_LOADER)
  add_library(faulty_loader MODULE faulty_loader.cc)
  target_include_directories(faulty_loader SYSTEM PRIVATE ${GPUMEMD_VULKAN_INCLUDE_DIR})
  target_compile_definitions(faulty_loader PRIVATE REAL_VULKAN_LOADER="${VULKAN_LOADER}")
  target_link_libraries(faulty_loader PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(faulty_loader PROPERTIES OUTPUT_NAME vulkan SUFFIX .so.1
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/faulty_vulkan)
endif()
