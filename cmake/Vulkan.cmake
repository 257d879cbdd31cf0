# The loader is opened at run time, so building needs only Vulkan's headers and a shader compiler.
set(GPUMEMD_HAS_VULKAN OFF)
if(GPUMEMD_VULKAN)
  find_path(GPUMEMD_VULKAN_INCLUDE_DIR vulkan/vulkan_core.h HINTS ENV VULKAN_SDK PATH_SUFFIXES include)
  find_program(GLSLANG glslangValidator HINTS ENV VULKAN_SDK PATH_SUFFIXES bin)
  if(GPUMEMD_VULKAN_INCLUDE_DIR AND GLSLANG)
    set(GPUMEMD_HAS_VULKAN ON)
  endif()
endif()
if(GPUMEMD_HAS_VULKAN)
  message(STATUS "Vulkan headers: ${GPUMEMD_VULKAN_INCLUDE_DIR}")
else()
  message(NOTICE "Vulkan's headers or glslang are not in use: this build has no Vulkan backend")
endif()

# Compiles each further argument, NAME.comp, to a list of words that `target` can include as
# NAME.spv.inc.
function(gpumemd_embed_shaders target)
  foreach(shader ${ARGN})
    cmake_path(GET shader STEM name)
    set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.spv.inc)
    add_custom_command(
      OUTPUT ${output}
      COMMAND ${GLSLANG} --quiet --target-env vulkan1.2 -x --depfile ${output}.d -o ${output}
              ${CMAKE_CURRENT_SOURCE_DIR}/${shader}
      DEPENDS ${shader}
      DEPFILE ${output}.d
      COMMENT "Compiling ${name}.comp"
      VERBATIM)
    target_sources(${target} PRIVATE ${output})
  endforeach()
  target_include_directories(${target} SYSTEM PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
endfunction()
