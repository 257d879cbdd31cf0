find_package(Threads REQUIRED)
find_package(absl CONFIG REQUIRED)
find_package(fmt CONFIG REQUIRED)
find_package(spdlog CONFIG REQUIRED)
find_package(CLI11 CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)
include(${CMAKE_CURRENT_LIST_DIR}/Rpc.cmake)

# The driver is loaded at run time, so building needs only the toolkit's headers and its compiler.
set(GPUMEMD_HAS_CUDA OFF)
if(GPUMEMD_CUDA)
  set(fetched_toolkit ${PROJECT_SOURCE_DIR}/build/toolkit/nvidia/cu13)
  find_program(NVCC nvcc PATH_SUFFIXES bin HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
               PATHS /usr/local/cuda ${fetched_toolkit})
  cmake_path(GET NVCC PARENT_PATH nvcc_directory)
  find_path(GPUMEMD_CUDA_INCLUDE_DIR cudaTypedefs.h PATH_SUFFIXES include
            HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${nvcc_directory}/..
            PATHS /usr/local/cuda ${fetched_toolkit})
  if(GPUMEMD_CUDA_INCLUDE_DIR)
    set(GPUMEMD_HAS_CUDA ON)
  endif()
endif()
if(GPUMEMD_HAS_CUDA)
  message(STATUS "CUDA headers: ${GPUMEMD_CUDA_INCLUDE_DIR}")
  include(${CMAKE_CURRENT_LIST_DIR}/Kernels.cmake)
else()
  message(NOTICE "No CUDA Toolkit is in use: this build of gpumemd is CPU-only")
endif()
