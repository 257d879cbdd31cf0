// The three parts of memory under CUDA's virtual memory management, each with one owner.
// None of these calls needs a current context.

#pragma once

#include <cstddef>
#include <memory>

#include "common/base/status.h"
#include "common/base/unique_fd.h"
#include "common/cuda/driver.h"

namespace gpumemd::cuda {

// What memory can be used for besides mapping. The GPU must support each use.
struct MemoryFeatures {
  bool exportable = false;
  // Registration with a network card for GPUDirect RDMA, by any process that maps the memory.
  bool rdma = false;
};

// A reference to memory on a GPU. The memory lives on while it is mapped or exported.
class PhysicalMemory {
 public:
  // What the size of every allocation on `device` must be a multiple of.
  static StatusOr<std::size_t> Granularity(const Driver& driver, CUdevice device,
                                           MemoryFeatures features);

  static StatusOr<std::unique_ptr<PhysicalMemory>> Create(const Driver& driver, CUdevice device,
                                                          std::size_t size,
                                                          MemoryFeatures features);
  // From a descriptor that Export made, in any process. The descriptor may be closed afterwards.
  static StatusOr<std::unique_ptr<PhysicalMemory>> Import(const Driver& driver, int descriptor);
  PhysicalMemory(const PhysicalMemory&) = delete;
  PhysicalMemory& operator=(const PhysicalMemory&) = delete;
  ~PhysicalMemory();

  CUmemGenericAllocationHandle handle() const { return handle_; }
  // Not for memory that was imported.
  StatusOr<UniqueFd> Export() const;

 private:
  PhysicalMemory(const Driver& driver, CUmemGenericAllocationHandle handle)
      : driver_(driver), handle_(handle) {}

  const Driver& driver_;
  CUmemGenericAllocationHandle handle_;
};

// A reserved range of addresses, and the memory that is mapped there, if any.
class AddressRange {
 public:
  static StatusOr<std::unique_ptr<AddressRange>> Reserve(const Driver& driver, std::size_t size);
  AddressRange(const AddressRange&) = delete;
  AddressRange& operator=(const AddressRange&) = delete;
  ~AddressRange();

  // Maps all of `memory`, which has the range's size. No device has access until it is granted.
  Status Map(const PhysicalMemory& memory);
  Status Grant(CUdevice device, bool writable);
  // Does nothing if nothing is mapped. The addresses stay reserved, and Map may follow again.
  void Unmap();

  // Not for the CPU to dereference.
  std::byte* data() const;

 private:
  AddressRange(const Driver& driver, CUdeviceptr address, std::size_t size)
      : driver_(driver), address_(address), size_(size) {}

  const Driver& driver_;
  CUdeviceptr address_;
  std::size_t size_;
  bool mapped_ = false;
};

inline CUdeviceptr ToDevicePointer(const void* address) {
  return reinterpret_cast<CUdeviceptr>(address);
}

}  // namespace gpumemd::cuda
