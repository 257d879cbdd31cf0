add_subdirectory(cpp)
add_subdirectory(cli)
