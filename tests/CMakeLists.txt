find_package(GTest CONFIG REQUIRED)

# Optimising tests would only double the time that they take to compile.
add_compile_options(-O0)

# Runs a GoogleTest program as the test `name`, and leaves its report for scripts/check_skips.py.
function(add_gtest name program)
  cmake_parse_arguments(PARSE_ARGV 2 arg "" FILTER ENVIRONMENT)
  add_test(NAME ${name} COMMAND ${program} --gtest_brief
                                --gtest_output=xml:${PROJECT_BINARY_DIR}/reports/${name}.xml)
  if(arg_FILTER)
    list(APPEND arg_ENVIRONMENT GTEST_FILTER=${arg_FILTER})
  endif()
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "${arg_ENVIRONMENT}" SKIP_RETURN_CODE 77)
endfunction()

if(GPUMEMD_HAS_CUDA)
  # The environment that makes a program load the fake driver.
  set(fake_directory ${PROJECT_BINARY_DIR}/fake_cuda)
  set(fake_environment FAKE_CUDA=1 LD_LIBRARY_PATH=${fake_directory})
  add_subdirectory(fake_cuda)
endif()

# The environment that makes a program use Mesa's software renderer, under the validation layers.
# Sanitizers would report on those two.
if(GPUMEMD_HAS_VULKAN AND NOT GPUMEMD_SANITIZE)
  find_file(LAVAPIPE_MANIFEST NAMES lvp_icd.json lvp_icd.${CMAKE_SYSTEM_PROCESSOR}.json
            PATH_SUFFIXES share/vulkan/icd.d)
  set(lavapipe_environment GPUMEMD_TEST_BACKEND=vulkan VK_DRIVER_FILES=${LAVAPIPE_MANIFEST}
      VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation
      VK_LAYER_SETTINGS_PATH=${CMAKE_CURRENT_SOURCE_DIR}/vulkan)
  add_subdirectory(vulkan)
endif()

add_subdirectory(conformance)
add_subdirectory(core)
add_subdirectory(format)
add_subdirectory(plan)
add_subdirectory(programs/campaign)
add_subdirectory(scenarios)

foreach(disk faulty_disk stuck_disk)
  add_library(${disk} MODULE programs/${disk}.cc)
  target_compile_options(${disk} PRIVATE -fno-sanitize=all) # It loads before their runtime.
  set_target_properties(${disk} PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
endforeach()
