#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "common/chunk.h"
#include "gpumemd/tensor.h"

namespace gpumemd::cli {

// Streams tensors' elements in row-major order through a window of bounded size, so that they may
// be larger than this process's memory.
class TensorReader {
 public:
  using Sink = std::function<absl::Status(Bytes)>;

  explicit TensorReader(Sink sink) : sink_(std::move(sink)) {}

  // Small tensors share downloads if they are read in the order of their bytes.
  absl::Status Read(const Tensor& tensor);

 private:
  absl::Status ReadRange(const Buffer& buffer, std::uint64_t begin, std::uint64_t end);
  absl::Status ReadStrided(const Tensor& tensor);

  Sink sink_;
  std::vector<std::byte> window_;
  // The range that the window holds; the handle is empty if it holds none.
  std::string handle_;
  std::uint64_t begin_ = 0;
};

}  // namespace gpumemd::cli
