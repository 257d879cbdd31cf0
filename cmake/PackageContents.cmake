# CPack reads this once for each kind of package.

if(CPACK_GENERATOR STREQUAL DEB)
  set(components programs service)
else()
  set(components programs libraries)
endif()
list(GET CPACK_INSTALL_CMAKE_PROJECTS 0 build)
set(CPACK_INSTALL_CMAKE_PROJECTS)
foreach(component IN LISTS components)
  list(APPEND CPACK_INSTALL_CMAKE_PROJECTS ${build} gpumemd ${component} /)
endforeach()
