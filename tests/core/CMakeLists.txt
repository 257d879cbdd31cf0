# Links no gRPC, so that ThreadSanitizer sees all of it.
add_executable(core_test
  common_test.cc dispatcher_test.cc engine_test.cc host_test.cc keeper_sync_test.cc packing_test.cc
  patch_test.cc ring_test.cc sequencer_test.cc sources_test.cc)
target_link_libraries(core_test PRIVATE gpumemd_core_static gpumemd_engine GTest::gtest_main)
add_gtest(core core_test)

if(GPUMEMD_HAS_CUDA)
  target_sources(core_test PRIVATE fake_cuda_test.cc)
  target_link_libraries(core_test PRIVATE gpumemd_cuda)
  add_dependencies(core_test fake_cuda)
  add_gtest(core.fake_cuda core_test FILTER Engine*:Fake* ENVIRONMENT ${fake_environment})

  # A program of its own, as the fake driver looks for its control file only once.
  add_executable(driver_failure_test driver_failure_test.cc)
  target_link_libraries(driver_failure_test PRIVATE gpumemd_cuda gpumemd_engine GTest::gtest_main)
  add_dependencies(driver_failure_test fake_cuda)
  add_gtest(core.driver_failure driver_failure_test ENVIRONMENT ${fake_environment})
endif()
