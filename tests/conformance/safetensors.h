#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tests/support/testing.h"

namespace gpumemd {

using NamedBytes = std::vector<std::pair<std::string, ByteVector>>;

// A file with these U8 tensors, in this order, and two entries of metadata.
inline std::string Safetensors(const NamedBytes& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt","note":"file"})";
  std::string data;
  for (const auto& [name, bytes] : tensors) {
    header += fmt::format(R"(,"{}":{{"dtype":"U8","shape":[{}],"data_offsets":[{},{}]}})", name,
                          bytes.size(), data.size(), data.size() + bytes.size());
    data.append(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  }
  const std::uint64_t size = header.size() + 1;
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + "}" + data;
}

}  // namespace gpumemd
