// What the targets for file formats share.

#pragma once

#include <algorithm>
#include <string>

#include "common/format/header.h"
#include "common/status.h"
#include "tests/fuzz/fuzz.h"

namespace gpumemd::format {

class Memory final : public Source {
 public:
  explicit Memory(std::string bytes) : bytes_(std::move(bytes)) {}

  std::uint64_t size() const override { return bytes_.size(); }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override {
    Require(offset <= bytes_.size() && size <= bytes_.size() - offset);
    return bytes_.substr(offset, size);
  }

 private:
  std::string bytes_;
};

// An error must blame the file, and fit the protocol: it travels in a call's trailer.
inline bool Accepted(const absl::Status& status) {
  if (status.ok()) return true;
  Require(ReasonOf(status) == Reason::kBadFile);
  Require(status.message().size() < 4096 && ExpectUtf8("", MessageOf(status)).ok());
  return false;
}

// Mutation rarely keeps a header's length right, so this puts it in front. The header ends at '#'.
inline std::string WithLength(std::string_view input, std::size_t length_bytes) {
  const std::uint64_t length = std::min(input.find('#'), input.size());
  return std::string(reinterpret_cast<const char*>(&length), length_bytes) + std::string(input);
}

// The tensors must fill the file after its header.
inline void RequireFilled(const Header& header, const Source& source) {
  std::uint64_t end = header.size_bytes;
  for (const auto& [name, layout] : header.tensors) {
    Require(ExpectUtf8("", name).ok() && layout.begin_byte() == end);
    end += layout.size_bytes();
    Require(layout.end_byte() == end && end <= source.size());
  }
  Require(end == source.size());
}

}  // namespace gpumemd::format
