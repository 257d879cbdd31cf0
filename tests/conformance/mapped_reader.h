#pragma once

#include <set>

#include "gpumemd/bundle_mapping.h"
#include "tests/support/testing.h"

namespace gpumemd {

// Reads mapped memory as a client's own code would: on a GPU, through the driver.
class MappedReader {
 public:
  MappedReader() = default;
  MappedReader(const MappedReader&) = delete;
  MappedReader& operator=(const MappedReader&) = delete;
  ~MappedReader();

  // From the tensor's first element on.
  ByteVector Read(const MappedTensor& tensor, std::size_t size);

 private:
  // Those whose primary context it keeps, as starting one is slow.
  std::set<int> cuda_devices_;
};

}  // namespace gpumemd
