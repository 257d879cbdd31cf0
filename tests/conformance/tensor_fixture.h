#pragma once

#include <numeric>

#include "tests/conformance/fixture.h"

namespace gpumemd {

using Shape = std::vector<std::int64_t>;
using Values = std::vector<std::int32_t>;

inline Values ValuesOf(const absl::StatusOr<Tensor>& tensor) {
  Values values(Must(tensor).layout.size_bytes() / sizeof(std::int32_t));
  EXPECT_OK(tensor->Download(std::as_writable_bytes(std::span(values))));
  return values;
}

class TensorTest : public ConformanceTest {
 protected:
  // Holds 0, 1, 2 and so on.
  Tensor Counting(const Shape& shape, const std::string& device = {}) const {
    const Tensor tensor = Must(Tensor::Allocate(client(), Dtype::kI32, shape, {device}));
    Values values(tensor.layout.size_bytes() / sizeof(std::int32_t));
    std::iota(values.begin(), values.end(), 0);
    EXPECT_OK(tensor.Upload(std::as_bytes(std::span(values))));
    return tensor;
  }
  // Cycles through all devices.
  std::vector<std::string> Devices(std::size_t count) const {
    const std::vector<DeviceInfo> all = Must(client().ListDevices());
    std::vector<std::string> devices(count);
    for (std::size_t i = 0; i < count; ++i) devices[i] = all[i % all.size()].id;
    return devices;
  }
};

}  // namespace gpumemd
