# Makes one program of a page's C++ blocks: their includes, and then the rest, in order, as main.
#   cmake -DPAGE=FILE.md -DOUTPUT=FILE.cc -P manual.cmake

file(READ ${PAGE} rest)
set(body "")
while(rest MATCHES "```cpp\n(.*)")
  set(rest "${CMAKE_MATCH_1}")
  string(FIND "${rest}" "```" end)
  string(SUBSTRING "${rest}" 0 ${end} block)
  string(APPEND body "${block}")
endwhile()

set(include_line "#include [^\n]*\n")
string(REGEX MATCHALL "${include_line}" includes "${body}")
string(REGEX REPLACE "${include_line}" "" body "${body}")
file(WRITE ${OUTPUT} "#undef NDEBUG\n#include <cstdio>\n" ${includes}
     "int main() {\n${body}std::puts(\"The last block has run.\");\n}\n")
