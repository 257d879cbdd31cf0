// Named tensors that outlive the program that made them.

#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

#include "gpumemd/buffer.h"
#include "gpumemd/info.h"
#include "gpumemd/tensor_layout.h"

namespace gpumemd {

struct Tensor {
  // All of `buffer` as one-dimensional U8.
  static Tensor Bytes(const Buffer& buffer);

  Buffer buffer;
  TensorLayout layout;
};

using Tensors = std::map<std::string, Tensor, std::less<>>;

struct PublishOptions {
  Metadata metadata = {};
  // Fail with Reason::kVersionMismatch unless this is the current version; may be kAbsent.
  std::optional<std::uint64_t> expected_version = {};
  // Publish a packed copy, and leave the originals writable.
  bool copy = false;
};

// One version of a published name, read-only. It stays as it is, whatever happens to the name.
// Thread-safe, and cheap to copy.
class Bundle {
 public:
  Bundle(const Bundle&) = default;
  Bundle& operator=(const Bundle&) = default;

  const BundleInfo& info() const;
  const Metadata& metadata() const;
  const Tensors& tensors() const;
  absl::StatusOr<Tensor> Find(std::string_view name) const;

 private:
  friend struct internal::Access;
  struct Contents;
  explicit Bundle(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace gpumemd
