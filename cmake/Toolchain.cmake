# How everything is compiled and linked.

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # With a base directory, checkouts in different places share their cache entries.
  set(CMAKE_CXX_COMPILER_LAUNCHER
      ${CMAKE_COMMAND} -E env CCACHE_BASEDIR=${PROJECT_SOURCE_DIR} CCACHE_NOHASHDIR=1 ${CCACHE})
endif()

# Designated initializers leave out defaults on purpose.
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers)
if(GPUMEMD_WERROR)
  add_compile_options(-Werror)
endif()
add_link_options(LINKER:--as-needed)
if(CMAKE_CXX_COMPILER_ID STREQUAL Clang AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 18)
  # Clang 18 changed how it names some templates, which Abseil's packages have from GCC. It also
  # warns of what GCC 12's own library calls.
  add_compile_options(-fclang-abi-compat=17 -Wno-deprecated-declarations)
endif()

if(GPUMEMD_SANITIZE)
  add_compile_options(-fsanitize=${GPUMEMD_SANITIZE} -fno-sanitize-recover=all)
  add_link_options(-fsanitize=${GPUMEMD_SANITIZE})
endif()
