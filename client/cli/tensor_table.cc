#include "client/cli/tensor_table.h"

#include <fmt/format.h>

#include <map>

#include "absl/strings/ascii.h"
#include "common/size.h"

namespace gpumemd::cli {
namespace {

// Runs of digits, and the text between them.
std::vector<std::string> SplitAtNumbers(const std::string& name) {
  std::vector<std::string> parts;
  for (const char c : name) {
    if (parts.empty() || absl::ascii_isdigit(c) != absl::ascii_isdigit(parts.back().back())) {
      parts.emplace_back();
    }
    parts.back() += c;
  }
  return parts;
}

std::vector<std::string> WithoutNumbers(std::vector<std::string> parts) {
  for (std::string& part : parts) {
    if (absl::ascii_isdigit(part.front())) part.clear();
  }
  return parts;
}

std::vector<std::string> DescribeTensor(const Tensor& tensor) {
  const TensorLayout& layout = tensor.layout;
  const std::string strides =
      layout.contiguous() ? "" : fmt::format(" strides [{}]", fmt::join(layout.strides(), ", "));
  return {std::string(DtypeName(layout.dtype())),
          fmt::format("[{}]{}", fmt::join(layout.shape(), ", "), strides),
          FormatSize(layout.size_bytes()), tensor.buffer.device()};
}

}  // namespace

Rows TensorTable(const Tensors& tensors, bool fold) {
  using Strings = std::vector<std::string>;
  struct Group {
    Strings name;
    std::size_t count = 0;
  };
  std::map<std::pair<Strings, Strings>, Group> groups;  // By name and description.
  for (const auto& [name, tensor] : tensors) {
    const Strings parts = SplitAtNumbers(name);
    Group& group = groups[{fold ? WithoutNumbers(parts) : Strings{name}, DescribeTensor(tensor)}];
    if (group.count++ == 0) group.name = parts;
    for (std::size_t i = 0; i < parts.size(); ++i) {
      if (group.name[i] != parts[i]) group.name[i] = "*";
    }
  }
  Rows rows = {{"TENSOR", "DTYPE", "SHAPE", "SIZE", "DEVICE"}};
  if (fold) rows.front().emplace_back("COUNT");
  for (const auto& [key, group] : groups) {
    Strings& row = rows.emplace_back(key.second);
    row.insert(row.begin(), fmt::format("{}", fmt::join(group.name, "")));
    if (fold) row.push_back(std::to_string(group.count));
  }
  return rows;
}

}  // namespace gpumemd::cli
