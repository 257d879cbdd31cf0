#pragma once

// Defines `name` as the bytes of the file at `path`, and a null after them.
// NOLINTBEGIN(bugprone-macro-parentheses): `name` is declared.
#define GPUMEMD_EMBED(name, path)                                                                 \
  asm(".pushsection .rodata\n.balign 64\n" #name ": .incbin \"" path "\"\n.byte 0\n.popsection"); \
  extern "C" [[gnu::visibility("hidden")]] const char name[]
// NOLINTEND(bugprone-macro-parentheses)
