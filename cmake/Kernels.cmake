# Kernels are compiled for one virtual architecture, to PTX that the driver compiles for its GPU when
# the daemon starts. So nothing links the CUDA runtime, and the driver may be older than the toolkit.

if(NVCC)
  message(STATUS "CUDA compiler: ${NVCC}")
else()
  message(NOTICE "nvcc was not found: this build of gpumemd refuses copy plans on GPUs")
endif()

# Adds a rule that makes `output` from `kernels`. Further arguments go to nvcc.
function(gpumemd_run_nvcc kernels output)
  cmake_path(GET output FILENAME name)
  # Only device code is made, so the host compiler merely preprocesses, and its version is free.
  add_custom_command(
    OUTPUT ${output}
    COMMAND ${NVCC} ${ARGN} -std=c++17 -I${PROJECT_SOURCE_DIR}
            -ccbin ${CMAKE_CXX_COMPILER} -allow-unsupported-compiler -Wno-deprecated-gpu-targets
            -MD -MF ${output}.d -o ${output} ${CMAKE_CURRENT_SOURCE_DIR}/${kernels}
    DEPENDS ${kernels}
    DEPFILE ${output}.d
    COMMENT "Compiling ${name}"
    VERBATIM)
endfunction()

# Compiles `kernels`, and gives `embedder`, a source of this directory, the results' paths as
# GPUMEMD_ASYNC_PTX, GPUMEMD_SYNC_PTX and, if there is one, GPUMEMD_FATBIN. Does nothing without nvcc.
function(gpumemd_embed_kernels kernels embedder)
  if(NOT NVCC)
    return()
  endif()
  cmake_path(GET kernels STEM name)
  set(stem ${CMAKE_CURRENT_BINARY_DIR}/${name})
  set(script ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/PortablePtx.cmake)
  set(images ${stem}.async.ptx ${stem}.sync.ptx)
  set(definitions GPUMEMD_ASYNC_PTX="${stem}.async.ptx" GPUMEMD_SYNC_PTX="${stem}.sync.ptx")

  # The oldest architecture that CUDA 13 knows.
  gpumemd_run_nvcc(${kernels} ${stem}.ptx -ptx -arch=compute_75 -DGPUMEMD_PORTABLE_PTX)
  add_custom_command(
    OUTPUT ${images}
    COMMAND ${CMAKE_COMMAND} -DSOURCE=${stem}.ptx -DASYNC=${stem}.async.ptx -DSYNC=${stem}.sync.ptx
            -P ${script}
    DEPENDS ${stem}.ptx ${script}
    VERBATIM)
  if(GPUMEMD_CUDA_ARCHITECTURES)
    gpumemd_run_nvcc(${kernels} ${stem}.fatbin -fatbin -arch=${GPUMEMD_CUDA_ARCHITECTURES})
    list(APPEND images ${stem}.fatbin)
    list(APPEND definitions GPUMEMD_FATBIN="${stem}.fatbin")
  endif()
  set_source_files_properties(${embedder} PROPERTIES
    OBJECT_DEPENDS "${images}" COMPILE_DEFINITIONS "${definitions}")
endfunction()
