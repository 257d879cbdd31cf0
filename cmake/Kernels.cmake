# Kernels are compiled to a fatbin that the driver loads, so nothing links the CUDA runtime.

set(GPUMEMD_CUDA_ARCHITECTURES all-major CACHE STRING
    "The value of nvcc's -arch. The default is each major architecture, and PTX for later ones.")
if(NVCC)
  message(STATUS "CUDA compiler: ${NVCC}")
else()
  message(NOTICE "nvcc was not found: this build of gpumemd refuses copy plans on GPUs")
endif()

# Compiles `kernels`, and gives `embedder`, a source of this directory, the result's path as
# GPUMEMD_FATBIN. Does nothing without nvcc.
function(gpumemd_embed_kernels kernels embedder)
  if(NOT NVCC)
    return()
  endif()
  cmake_path(GET kernels STEM name)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
  # Only device code is made, so the host compiler merely preprocesses, and its version is free.
  add_custom_command(
    OUTPUT ${fatbin}
    COMMAND ${NVCC} -fatbin -arch=${GPUMEMD_CUDA_ARCHITECTURES} -std=c++17 -I${PROJECT_SOURCE_DIR}
            -ccbin ${CMAKE_CXX_COMPILER} -allow-unsupported-compiler -Wno-deprecated-gpu-targets
            -MD -MF ${fatbin}.d -o ${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/${kernels}
    DEPENDS ${kernels}
    DEPFILE ${fatbin}.d
    COMMENT "Compiling ${kernels}"
    VERBATIM)
  set_source_files_properties(${embedder} PROPERTIES
    OBJECT_DEPENDS ${fatbin} COMPILE_DEFINITIONS GPUMEMD_FATBIN="${fatbin}")
endfunction()
