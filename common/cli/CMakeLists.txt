add_library(gpumemd_cli STATIC completion.cc documents.cc man_page.cc)
target_link_libraries(gpumemd_cli PUBLIC gpumemd_common CLI11::CLI11)

# Writes and installs the man page and shell completions of a program that calls AddGenerateFlag.
function(gpumemd_install_documents program man_section)
  if(CMAKE_CROSSCOMPILING)
    return()
  endif()
  set(kinds man bash zsh fish)
  set(files ${program}.${man_section} ${program} _${program} ${program}.fish)
  set(folders ${CMAKE_INSTALL_MANDIR}/man${man_section}
              ${CMAKE_INSTALL_DATADIR}/bash-completion/completions
              ${CMAKE_INSTALL_DATADIR}/zsh/vendor-completions
              ${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/documents)
  foreach(kind file folder IN ZIP_LISTS kinds files folders)
    set(path ${PROJECT_BINARY_DIR}/documents/${file})
    add_custom_command(TARGET ${program} POST_BUILD BYPRODUCTS ${path} VERBATIM
                       COMMAND $<TARGET_FILE:${program}> --generate ${kind} > ${path})
    install(FILES ${path} DESTINATION ${folder})
  endforeach()
endfunction()
