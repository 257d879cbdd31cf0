find_package(OpenSSL 3 REQUIRED)

add_executable(conformance_test
  certificates.cc claimant.cc main.cc
  access_test.cc bundle_test.cc claim_test.cc client_test.cc example_test.cc load_test.cc
  mapping_test.cc memory_test.cc model_test.cc order_test.cc remap_test.cc restart_test.cc
  tensor_test.cc)
target_link_libraries(conformance_test PRIVATE gpumemd::testing GTest::gtest OpenSSL::Crypto)
add_dependencies(conformance_test gpumemd gpumemd-keeper reshard)

function(add_conformance name)
  add_test(NAME conformance.${name} COMMAND conformance_test --gtest_brief)
  set_tests_properties(conformance.${name} PROPERTIES ENVIRONMENT "${ARGN}" SKIP_RETURN_CODE 77)
endfunction()
add_conformance(cpu GPUMEMD_TEST_BACKEND=cpu)

if(GPUMEMD_HAS_CUDA)
  target_sources(conformance_test PRIVATE fake_driver_test.cc gpu_mapping_test.cc mapped_reader.cc)
  target_link_libraries(conformance_test PRIVATE gpumemd_cuda)
  add_dependencies(conformance_test fake_cuda)
  add_conformance(fake_cuda GPUMEMD_TEST_BACKEND=cuda ${fake_environment})
  add_conformance(gpu GPUMEMD_TEST_BACKEND=cuda)
else()
  target_sources(conformance_test PRIVATE mapped_reader_without_cuda.cc)
endif()
