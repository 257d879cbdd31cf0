find_package(GTest CONFIG REQUIRED)

# Optimising tests would only double the time that they take to compile.
add_compile_options(-O0)

# Links no gRPC, so that ThreadSanitizer sees all of it.
add_executable(core_test core/common_test.cc core/engine_test.cc)
target_link_libraries(core_test PRIVATE gpumemd_transfer GTest::gtest_main)
add_test(NAME core COMMAND core_test)

add_executable(conformance_test
  conformance/bundle_test.cc conformance/client_test.cc conformance/main.cc
  conformance/mapping_test.cc conformance/memory_test.cc conformance/model_test.cc
  conformance/order_test.cc)
target_link_libraries(conformance_test PRIVATE gpumemd::testing GTest::gtest)
add_dependencies(conformance_test gpumemd)

function(add_conformance name)
  add_test(NAME conformance.${name} COMMAND conformance_test --gtest_brief)
  set_tests_properties(conformance.${name} PROPERTIES ENVIRONMENT "${ARGN}" SKIP_RETURN_CODE 77)
endfunction()
add_conformance(cpu GPUMEMD_TEST_BACKEND=cpu)

if(GPUMEMD_HAS_CUDA)
  set(fake_directory ${PROJECT_BINARY_DIR}/fake_cuda)
  add_library(fake_cuda SHARED fake_cuda/driver.cc fake_cuda/machine.cc)
  target_link_libraries(fake_cuda PRIVATE gpumemd_cuda)
  set_target_properties(fake_cuda PROPERTIES
    OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${fake_directory})
  set(fake FAKE_CUDA=1 LD_LIBRARY_PATH=${fake_directory})

  target_sources(conformance_test PRIVATE
    conformance/fake_driver_test.cc conformance/gpu_mapping_test.cc)
  target_link_libraries(conformance_test PRIVATE gpumemd_cuda)
  add_dependencies(conformance_test fake_cuda)
  add_conformance(fake_cuda GPUMEMD_TEST_BACKEND=cuda ${fake})
  add_conformance(gpu GPUMEMD_TEST_BACKEND=cuda)

  target_sources(core_test PRIVATE core/fake_cuda_test.cc)
  target_link_libraries(core_test PRIVATE gpumemd_cuda)
  add_dependencies(core_test fake_cuda)
  add_test(NAME core.fake_cuda COMMAND core_test --gtest_filter=Engine*:Fake*)
  set_tests_properties(core.fake_cuda PROPERTIES ENVIRONMENT "${fake}")
endif()
