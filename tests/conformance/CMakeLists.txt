find_package(OpenSSL 3 REQUIRED)

add_executable(conformance_test
  cancelling_server.cc certificates.cc claimant.cc main.cc stuck_disk_server.cc
  access_test.cc batch_test.cc bundle_test.cc claim_test.cc client_test.cc copy_plan_test.cc
  example_test.cc load_test.cc lost_reply_test.cc mapping_test.cc memory_test.cc model_test.cc
  order_test.cc remap_test.cc restart_test.cc small_things_test.cc tensor_test.cc vulkan_test.cc
  write_test.cc)
target_link_libraries(conformance_test
  PRIVATE gpumemd::testing gpumemd_wire GTest::gtest OpenSSL::Crypto)
add_dependencies(conformance_test gpumemd gpumemd-keeper cpp_manual reshard)

set(page ${PROJECT_SOURCE_DIR}/docs/cpp.md)
add_custom_command(OUTPUT cpp_manual.cc DEPENDS ${page} manual.cmake
  COMMAND ${CMAKE_COMMAND} -DPAGE=${page} -DOUTPUT=cpp_manual.cc
          -P ${CMAKE_CURRENT_SOURCE_DIR}/manual.cmake)
add_executable(cpp_manual ${CMAKE_CURRENT_BINARY_DIR}/cpp_manual.cc)
target_link_libraries(cpp_manual PRIVATE gpumemd::client)

# In two halves, which ctest runs side by side.
function(add_conformance_test name)
  foreach(shard 0 1)
    add_gtest(conformance.${name}.${shard} conformance_test
              ENVIRONMENT GTEST_TOTAL_SHARDS=2 GTEST_SHARD_INDEX=${shard} ${ARGN})
  endforeach()
endfunction()

# Sanitizers are slow, and the fake driver's daemon has CPU devices too.
if(NOT (GPUMEMD_SANITIZE AND GPUMEMD_HAS_CUDA))
  add_conformance_test(cpu GPUMEMD_TEST_BACKEND=cpu)
  add_conformance_test(cpu_without_ring GPUMEMD_TEST_BACKEND=cpu WITHOUT_RING=1
                       GTEST_FILTER=-*.TwoHundredThousand*:*.TenThousand*)
endif()

if(lavapipe_environment)
  add_dependencies(conformance_test vulkan_import)
  add_conformance_test(lavapipe ${lavapipe_environment} GTEST_FILTER=-*.TwoHundredThousand*)
endif()

if(GPUMEMD_HAS_CUDA)
  target_sources(conformance_test PRIVATE fake_driver_test.cc gpu_mapping_test.cc mapped_reader.cc)
  target_link_libraries(conformance_test PRIVATE gpumemd_cuda)
  add_dependencies(conformance_test fake_cuda)
  add_conformance_test(fake_cuda GPUMEMD_TEST_BACKEND=cuda ${fake_environment})
  add_gtest(conformance.gpu conformance_test ENVIRONMENT GPUMEMD_TEST_BACKEND=cuda)
else()
  target_sources(conformance_test PRIVATE mapped_reader_without_cuda.cc)
endif()
