find_package(GTest CONFIG REQUIRED)

# Optimising tests would only double the time that they take to compile.
add_compile_options(-O0)

if(GPUMEMD_HAS_CUDA)
  # The environment that makes a program load the fake driver.
  set(fake_directory ${PROJECT_BINARY_DIR}/fake_cuda)
  set(fake_environment FAKE_CUDA=1 LD_LIBRARY_PATH=${fake_directory})
  add_subdirectory(fake_cuda)
endif()

add_subdirectory(conformance)
add_subdirectory(core)
add_subdirectory(format)
add_subdirectory(plan)
add_subdirectory(programs/campaign)
