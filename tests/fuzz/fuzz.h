// What all fuzz targets share.

#pragma once

#include <cstdio>
#include <cstdlib>
#include <source_location>
#include <string_view>

// Makes `function`, which takes the input as a string_view, the program's target.
#define FUZZ_TARGET(function)                                                 \
  extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) { \
    function({data, size});                                                   \
    return 0;                                                                 \
  }

namespace gpumemd {

inline void Require(bool condition, std::source_location at = std::source_location::current()) {
  if (condition) return;
  std::fprintf(stderr, "%s:%u: a requirement failed\n", at.file_name(), at.line());
  std::abort();
}

// Takes the next line from the input.
inline std::string_view TakeLine(std::string_view& input) {
  const std::string_view line = input.substr(0, input.find('\n'));
  input.remove_prefix(line.size() + (line.size() < input.size() ? 1 : 0));
  return line;
}

// Takes a byte from the input, as a number below `bound`; 0 once there is none.
inline std::size_t TakeBelow(std::string_view& input, std::size_t bound) {
  if (input.empty()) return 0;
  const auto byte = static_cast<unsigned char>(input.front());
  input.remove_prefix(1);
  return byte % bound;
}

}  // namespace gpumemd
