# `cpack` makes a .deb and a tarball of the programs, and a .deb of the C++ library. The first two add
# a component that a plain install leaves out: systemd services, and the shared libraries.

# As they lie in the source tree, so that the manual's links to each other and to examples work.
install(DIRECTORY docs examples TYPE DOC PATTERN __pycache__ EXCLUDE)
install(FILES README.md CHANGELOG.md TYPE DOC)

install(FILES deploy/systemd/gpumemd.service deploy/systemd/gpumemd-keeper.service
              deploy/systemd/gpumemd-devices.service
        DESTINATION /lib/systemd/system COMPONENT service EXCLUDE_FROM_ALL)
install(FILES deploy/systemd/user/gpumemd.service deploy/systemd/user/gpumemd-keeper.service
        DESTINATION lib/systemd/user COMPONENT service EXCLUDE_FROM_ALL)
install(FILES deploy/systemd/gpumemd.toml DESTINATION /etc/gpumemd
        COMPONENT service EXCLUDE_FROM_ALL)
install(FILES deploy/debian/needrestart.conf DESTINATION /etc/needrestart/conf.d RENAME gpumemd.conf
        COMPONENT service EXCLUDE_FROM_ALL)

# glibc and the compiler's runtime stay the host's, as the GPU driver is loaded against them.
install(RUNTIME_DEPENDENCY_SET shared_libraries DESTINATION lib/gpumemd
        COMPONENT libraries EXCLUDE_FROM_ALL
        PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|m|pthread|resolv|rt|gcc_s|stdc\\+\\+)\\.so")
foreach(program gpumemd gpumemd-keeper gpumemctl)
  set_property(TARGET ${program} APPEND PROPERTY INSTALL_RPATH $ORIGIN/../lib/gpumemd)
  # An RPATH, unlike a RUNPATH, also serves the libraries' own dependencies.
  target_link_options(${program} PRIVATE LINKER:--disable-new-dtags)
endforeach()

set(CPACK_GENERATOR DEB TGZ)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/packages)
set(CPACK_PACKAGE_FILE_NAME gpumemd-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR})
set(CPACK_PACKAGE_CONTACT "The gpumemd project" CACHE STRING "The maintainer of the .deb")
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PROJECT_CONFIG_FILE ${CMAKE_CURRENT_LIST_DIR}/PackageContents.cmake)

set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_COMPONENT_PROGRAMS_GROUP daemon)
set(CPACK_COMPONENT_SERVICE_GROUP daemon)
set(CPACK_DEBIAN_DAEMON_PACKAGE_NAME gpumemd)
set(CPACK_DEBIAN_DAEMON_DESCRIPTION
    "Programs allocate, fill, copy and share GPU memory through it, and map it with no copy.")
set(CPACK_DEBIAN_DAEMON_PACKAGE_SECTION admin)
# libcurl only recommends the authorities, without which no load by HTTPS works.
set(CPACK_DEBIAN_DAEMON_PACKAGE_DEPENDS "ca-certificates, passwd")
set(CPACK_DEBIAN_DAEMON_PACKAGE_SUGGESTS "libvulkan1, mesa-vulkan-drivers")
set(CPACK_DEBIAN_DAEMON_PACKAGE_SHLIBDEPS ON)
foreach(file conffiles postinst prerm)
  list(APPEND CPACK_DEBIAN_DAEMON_PACKAGE_CONTROL_EXTRA ${PROJECT_SOURCE_DIR}/deploy/debian/${file})
endforeach()

set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_NAME libgpumemd-dev)
set(CPACK_DEBIAN_DEVELOPMENT_DESCRIPTION
    "This package has its C++ client library and GoogleTest fixture, for CMake's find_package.")
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_SECTION libdevel)
# gRPC's CMake package refuses to load without its compiler plugins.
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_DEPENDS
    "libabsl-dev, libfmt-dev, libgrpc++-dev, libprotobuf-dev, libssl-dev, protobuf-compiler-grpc")
set(CPACK_DEBIAN_DEVELOPMENT_PACKAGE_SUGGESTS "gpumemd, libgtest-dev")
include(CPack)
