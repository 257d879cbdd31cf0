# The programs, and the client library as the CMake package `gpumemd`.

include(CMakePackageConfigHelpers)

install(TARGETS gpumemd gpumemd-keeper gpumemctl RUNTIME_DEPENDENCY_SET shared_libraries)
install(FILES server/keeper/gpumemd-keeper.8 DESTINATION ${CMAKE_INSTALL_MANDIR}/man8)

set(libraries base client common core core_static format proto testing wire)
if(GPUMEMD_HAS_CUDA)
  list(APPEND libraries cuda)
endif()
foreach(library IN LISTS libraries)
  set_target_properties(gpumemd_${library} PROPERTIES EXPORT_NAME ${library})
  install(TARGETS gpumemd_${library} EXPORT gpumemd COMPONENT development)
endforeach()
install(DIRECTORY common/include/ client/core/include/ client/cpp/include/ TYPE INCLUDE
        COMPONENT development)

set(package ${CMAKE_INSTALL_LIBDIR}/cmake/gpumemd)
install(EXPORT gpumemd NAMESPACE gpumemd:: FILE gpumemdTargets.cmake DESTINATION ${package}
        COMPONENT development)
# Releases only ever add to the API, so any later one will do.
write_basic_package_version_file(gpumemdConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/gpumemdConfig.cmake cmake/Rpc.cmake
              ${PROJECT_BINARY_DIR}/gpumemdConfigVersion.cmake
        DESTINATION ${package} COMPONENT development)
