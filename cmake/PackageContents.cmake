# CPack reads this once for each kind of package.

if(CPACK_GENERATOR STREQUAL DEB)
  set(CPACK_COMPONENTS_ALL programs service development)
else()
  set(CPACK_COMPONENTS_ALL programs libraries)
  set(CPACK_COMPONENTS_GROUPING ALL_COMPONENTS_IN_ONE)
  set(CPACK_ARCHIVE_COMPONENT_INSTALL ON)
  set(CPACK_COMPONENT_INCLUDE_TOPLEVEL_DIRECTORY ON)
endif()
