# Links no gRPC, so that ThreadSanitizer sees all of it.
add_executable(core_test common_test.cc engine_test.cc)
target_link_libraries(core_test PRIVATE gpumemd_transfer GTest::gtest_main)
add_test(NAME core COMMAND core_test)

if(GPUMEMD_HAS_CUDA)
  target_sources(core_test PRIVATE fake_cuda_test.cc)
  target_link_libraries(core_test PRIVATE gpumemd_cuda)
  add_dependencies(core_test fake_cuda)
  add_test(NAME core.fake_cuda COMMAND core_test --gtest_filter=Engine*:Fake*)
  set_tests_properties(core.fake_cuda PROPERTIES ENVIRONMENT "${fake_environment}")
endif()
