#include "common/cuda/virtual_memory.h"

#include <bit>

#include "common/base/status.h"

namespace gpumemd::cuda {
namespace {

CUmemLocation LocationOf(CUdevice device) {
  CUmemLocation location{};
  location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  location.id = device;
  return location;
}

CUmemAllocationProp PropertiesFor(CUdevice device, MemoryFeatures features) {
  CUmemAllocationProp properties{};
  properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  properties.requestedHandleTypes =
      features.exportable ? CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR : CU_MEM_HANDLE_TYPE_NONE;
  properties.location = LocationOf(device);
  properties.allocFlags.gpuDirectRDMACapable = features.rdma ? 1 : 0;
  return properties;
}

}  // namespace

StatusOr<std::size_t> PhysicalMemory::Granularity(const Driver& driver, CUdevice device,
                                                  MemoryFeatures features) {
  const CUmemAllocationProp properties = PropertiesFor(device, features);
  std::size_t size = 0;
  RETURN_IF_ERROR(driver.Check(
      driver.MemGetAllocationGranularity(&size, &properties, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
      "reading the allocation granularity"));
  return size;
}

StatusOr<std::unique_ptr<PhysicalMemory>> PhysicalMemory::Create(const Driver& driver,
                                                                 CUdevice device, std::size_t size,
                                                                 MemoryFeatures features) {
  const CUmemAllocationProp properties = PropertiesFor(device, features);
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(
      driver.Check(driver.MemCreate(&handle, size, &properties, 0), "allocating GPU memory"));
  return std::unique_ptr<PhysicalMemory>(new PhysicalMemory(driver, handle));
}

StatusOr<std::unique_ptr<PhysicalMemory>> PhysicalMemory::Import(const Driver& driver,
                                                                 int descriptor) {
  CUmemGenericAllocationHandle handle = 0;
  RETURN_IF_ERROR(driver.Check(
      driver.MemImportFromShareableHandle(&handle, std::bit_cast<void*>(std::intptr_t{descriptor}),
                                          CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR),
      "importing GPU memory"));
  return std::unique_ptr<PhysicalMemory>(new PhysicalMemory(driver, handle));
}

StatusOr<UniqueFd> PhysicalMemory::Export() const {
  int descriptor = -1;
  RETURN_IF_ERROR(
      driver_.Check(driver_.MemExportToShareableHandle(&descriptor, handle_,
                                                       CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0),
                    "exporting GPU memory"));
  return UniqueFd(descriptor);
}

PhysicalMemory::~PhysicalMemory() { driver_.MemRelease(handle_); }

StatusOr<std::unique_ptr<AddressRange>> AddressRange::Reserve(const Driver& driver,
                                                              std::size_t size) {
  CUdeviceptr address = 0;
  RETURN_IF_ERROR(
      driver.Check(driver.MemAddressReserve(&address, size, 0, 0, 0), "reserving GPU addresses"));
  return std::unique_ptr<AddressRange>(new AddressRange(driver, address, size));
}

AddressRange::~AddressRange() {
  Unmap();
  driver_.MemAddressFree(address_, size_);
}

Status AddressRange::Map(const PhysicalMemory& memory) {
  RETURN_IF_ERROR(
      driver_.Check(driver_.MemMap(address_, size_, 0, memory.handle(), 0), "mapping GPU memory"));
  mapped_ = true;
  return OkStatus();
}

Status AddressRange::Grant(CUdevice device, bool writable) {
  const CUmemAccessDesc access{
      .location = LocationOf(device),
      .flags = writable ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_READ};
  return driver_.Check(driver_.MemSetAccess(address_, size_, &access, 1),
                       "granting access to GPU memory");
}

void AddressRange::Unmap() {
  if (mapped_) driver_.MemUnmap(address_, size_);
  mapped_ = false;
}

std::byte* AddressRange::data() const { return std::bit_cast<std::byte*>(address_); }

}  // namespace gpumemd::cuda
