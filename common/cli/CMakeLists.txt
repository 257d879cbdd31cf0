add_library(gpumemd_cli STATIC completion.cc)
target_link_libraries(gpumemd_cli PUBLIC gpumemd_common CLI11::CLI11)

find_program(LOWDOWN lowdown)
if(NOT LOWDOWN)
  message(NOTICE "lowdown was not found: the programs will have no man pages")
endif()

# Makes a program's man page from its page of the manual, and its completion scripts from shells/.
# They are installed, and embedded for documents.h.
function(gpumemd_add_documents PROGRAM section summary page)
  set(here ${CMAKE_CURRENT_FUNCTION_LIST_DIR})
  set(out ${CMAKE_CURRENT_BINARY_DIR}/documents)
  set(shells bash zsh fish)
  set(folders bash-completion/completions zsh/vendor-completions fish/vendor_completions.d)
  set(names ${PROGRAM} _${PROGRAM} ${PROGRAM}.fish)
  foreach(shell folder name IN ZIP_LISTS shells folders names)
    configure_file(${here}/shells/${shell} ${out}/${shell} @ONLY)
    install(FILES ${out}/${shell} DESTINATION ${CMAKE_INSTALL_DATADIR}/${folder} RENAME ${name})
  endforeach()

  if(LOWDOWN)
    # The page's title gives way to the two headings that a man page begins with.
    add_custom_command(OUTPUT ${out}/man DEPENDS ${PROJECT_SOURCE_DIR}/${page} VERBATIM
      COMMAND sed "1c ## NAME\\n\\n${PROGRAM} - ${summary}\\n\\n## DESCRIPTION"
                  ${PROJECT_SOURCE_DIR}/${page}
        | ${LOWDOWN} -s -tman --out-no-smarty --nroff-nolinks -M shiftheadinglevelby=-1
                     -M title=${PROGRAM} -M section=${section}
                     -M "source=gpumemd ${PROJECT_VERSION}" -o ${out}/man)
    install(FILES ${out}/man DESTINATION ${CMAKE_INSTALL_MANDIR}/man${section}
            RENAME ${PROGRAM}.${section})
  else()
    file(CONFIGURE OUTPUT ${out}/man CONTENT "")
  endif()

  target_sources(${PROGRAM} PRIVATE ${here}/documents.cc)
  set_source_files_properties(${here}/documents.cc PROPERTIES
    COMPILE_DEFINITIONS GPUMEMD_DOCUMENTS="${out}" SKIP_UNITY_BUILD_INCLUSION ON
    OBJECT_DEPENDS "${out}/man;${out}/bash;${out}/zsh;${out}/fish")
endfunction()
