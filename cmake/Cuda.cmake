# The driver is loaded at run time, so building needs only the toolkit's headers and its compiler.
set(GPUMEMD_HAS_CUDA OFF)
if(GPUMEMD_CUDA)
  set(fetched_toolkit ${PROJECT_SOURCE_DIR}/build/toolkit/nvidia/cu13)
  find_program(NVCC nvcc PATH_SUFFIXES bin HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
               PATHS /usr/local/cuda ${fetched_toolkit})
  cmake_path(GET NVCC PARENT_PATH nvcc_directory)
  # pip has put NVIDIA's wheel of headers on the prefix path.
  find_path(GPUMEMD_CUDA_INCLUDE_DIR cudaTypedefs.h PATH_SUFFIXES include nvidia/cu13/include
            HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH ${nvcc_directory}/..
            PATHS /usr/local/cuda ${fetched_toolkit})
  if(GPUMEMD_CUDA_INCLUDE_DIR)
    set(GPUMEMD_HAS_CUDA ON)
  endif()
endif()
if(GPUMEMD_HAS_CUDA)
  message(STATUS "CUDA headers: ${GPUMEMD_CUDA_INCLUDE_DIR}")
else()
  message(NOTICE "No CUDA Toolkit is in use: this build has no CUDA backend")
endif()
