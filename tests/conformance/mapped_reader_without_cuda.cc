// Stands in for mapped_reader.cc in a build without the CUDA Toolkit.

#include "tests/conformance/mapped_reader.h"

namespace gpumemd {

MappedReader::~MappedReader() = default;

ByteVector MappedReader::Read(const MappedTensor& tensor, std::size_t size) {
  return {tensor.data, tensor.data + size};
}

}  // namespace gpumemd
