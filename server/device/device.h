// The interface that the CUDA, Vulkan and CPU backends share.

#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "common/base/bytes.h"
#include "common/base/unique_fd.h"
#include "gpumemd/info.h"
#include "server/device/block.h"
#include "server/device/packing.h"
#include "server/device/strided_copy.h"

namespace gpumemd::server {

// Writes a part of a new host block, at `offset`. Several threads call it as the parts come to
// exist, which takes about as long as filling them does.
using Filler = std::function<absl::Status(std::uint64_t offset, MutableBytes part)>;

// A point in a stream. Thread-safe.
class Event {
 public:
  virtual ~Event() = default;

  // Whether the work before it has finished. After an error that work no longer runs either.
  virtual absl::StatusOr<bool> Done() = 0;
};

// Runs work in order: a GPU's some time after the call, a CPU's during it. Not thread-safe.
// Every address must lie in a block that the stream's device can Reach.
class Stream {
 public:
  virtual ~Stream() = default;

  // Repeats the low `width` bytes of `value`. `width` is 1, 2 or 4, and divides `size` and
  // the offset.
  virtual absl::Status Memset(BlockAddress to, std::uint64_t size, std::uint32_t value,
                              int width) = 0;
  // The ranges may overlap only on a CPU.
  virtual absl::Status Copy(BlockAddress to, BlockAddress from, std::uint64_t size) = 0;
  // Both ends must be on the host for a CPU, and on itself or its peers for a GPU. It may read the
  // bytes between the source's elements, and up to 15 around them, but never outside their block.
  // After an error, no earlier work is still running.
  virtual absl::Status CopyStrided(const StridedCopy& copy) = 0;
  // Only if the device has_packing_kernels.
  virtual absl::Status RunPacking(const packing::Call<BlockAddress>& call);
  // After an error, no earlier work is still running.
  virtual absl::StatusOr<std::shared_ptr<Event>> Record() = 0;
};

// Thread-safe. What a device makes may outlive it.
class Device {
 public:
  virtual ~Device() = default;

  // Without free_bytes, which changes.
  virtual const DeviceInfo& info() const = 0;
  virtual absl::StatusOr<std::uint64_t> FreeBytes() = 0;

  // `size` is a positive multiple of kBlockBytes. A CPU's new blocks are zero; a GPU's may not be.
  // Only a CPU takes a `fill`.
  virtual absl::StatusOr<std::unique_ptr<Block>> Allocate(std::uint64_t size,
                                                          const Filler& fill) = 0;
  // The block, with its bytes, of which Export gave a writable descriptor in any process.
  virtual absl::StatusOr<std::unique_ptr<Block>> Import(UniqueFd descriptor,
                                                        std::uint64_t size) = 0;
  // Makes a block on the host reachable for all devices of this one's backend, or, if it can be
  // exported, for those that have DeviceInfo::pins_shared_memory.
  virtual absl::StatusOr<std::unique_ptr<Block>> Pin(std::unique_ptr<Block> block) = 0;
  // Whether this device's streams can use `block` directly. Grants peer access or imports the block
  // if that is needed.
  virtual bool Reach(Block& block) = 0;
  // Whether its strided copies can use the memory of `other`, once that is Reached.
  virtual bool IsPeer(const Device& other) const = 0;
  // Why its streams cannot run strided copies, if they cannot.
  virtual absl::Status CanCopyStrided() const = 0;
  // Without them, the CPU packs, hashes and patches the device's memory, by way of staging.
  virtual bool has_packing_kernels() const { return false; }

  virtual absl::StatusOr<std::unique_ptr<Stream>> CreateStream() = 0;

  bool is_cpu() const { return info().is_cpu(); }
};

// Waits for an event and returns the failure of the work before it, if any.
absl::Status Await(Event& event);
// Waits for all that a stream has been given, and returns `status` or else how that ended.
absl::Status Drain(Stream& stream, absl::Status status = {});

}  // namespace gpumemd::server
