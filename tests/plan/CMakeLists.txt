add_executable(plan_test copy_test.cc order_test.cc overlap_test.cc reference.cc)
target_link_libraries(plan_test PRIVATE gpumemd_engine GTest::gtest_main)
# The naive loop visits every element of every case.
set_source_files_properties(reference.cc PROPERTIES COMPILE_OPTIONS -O1)

set(share GPUMEMD_TEST_PERCENT=100)
if(GPUMEMD_SANITIZE)
  set(share GPUMEMD_TEST_PERCENT=25)
  target_compile_definitions(plan_test PRIVATE GPUMEMD_SANITIZED)
endif()

add_gtest(plan plan_test ENVIRONMENT ${share})

if(GPUMEMD_HAS_CUDA AND NVCC)
  add_dependencies(plan_test fake_cuda)
  add_gtest(plan.fake_cuda plan_test FILTER -Overlap*
            ENVIRONMENT ${fake_environment} ${share} GPUMEMD_TEST_BACKEND=cuda)
endif()

if(lavapipe_environment)
  # Its shaders would take minutes for 2^32 elements.
  add_gtest(plan.lavapipe plan_test FILTER -Overlap*:*TwoToThe32*
            ENVIRONMENT ${lavapipe_environment} ${share})
endif()
