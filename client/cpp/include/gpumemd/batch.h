// Many small operations in one round trip.
//
//   gpumemd::Batch batch;
//   const auto scratch = batch.Allocate(4096);
//   batch.Memset(scratch, 0xFF);
//   batch.Copy(existing, scratch);
//   batch.Release(scratch);
//   const gpumemd::BatchResult result = client.Run(batch);

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "gpumemd/buffer.h"
#include "gpumemd/copy_plan.h"

namespace gpumemd {

// Stands for the Buffer, Event or CopyPlan that an operation of a batch will make.
template <typename T>
struct Planned {
  std::size_t index;
};

// A T that exists, or that an earlier operation of the same batch will make.
template <typename T>
class Operand {
 public:
  // NOLINTBEGIN(google-explicit-constructor): either is meant to be passed as it is.
  Operand(const T& object) : object_(&object) {}
  Operand(Planned<T> planned) : index_(planned.index) {}
  // NOLINTEND(google-explicit-constructor)

 private:
  friend class Batch;
  const T* object_ = nullptr;
  std::size_t index_ = 0;
};

// A Shard whose buffer may be one that an earlier operation of the batch makes.
struct ShardOperand {
  Operand<Buffer> buffer;
  std::uint64_t offset = 0;
};

// A list of operations for Client::Run. Each does what the method of the same name does on a
// Client, Buffer, Stream or CopyPlan, and adding one makes no call. A batch keeps the objects that
// it names alive, and may be run many times. DaemonInfo::limits bounds its length, its size and its
// downloads. Not thread-safe.
class Batch {
 public:
  Batch();
  Batch(Batch&&) noexcept;
  Batch& operator=(Batch&&) noexcept;
  ~Batch();

  // The number of operations.
  std::size_t size() const;

  Planned<Buffer> Allocate(std::uint64_t size, const AllocateOptions& options = {});
  Planned<Buffer> View(Operand<Buffer> buffer, const ViewOptions& options = {});
  void Release(Operand<Buffer> buffer);
  // Copies `data` into the batch at once. Ignores `options.progress`.
  void Upload(Operand<Buffer> buffer, std::span<const std::byte> data,
              const TransferOptions& options = {});
  // Fills `out` during Client::Run, so `out` must be valid then. Ignores `options.progress`.
  void Download(Operand<Buffer> buffer, std::span<std::byte> out,
                const TransferOptions& options = {});
  void Memset(Operand<Buffer> buffer, std::uint32_t value, const MemsetOptions& options = {});
  void Copy(Operand<Buffer> destination, Operand<Buffer> source, const CopyOptions& options = {});
  Planned<CopyPlan> CreateCopyPlan(const CopySpec& spec);
  void RunCopyPlan(Operand<CopyPlan> plan, const std::vector<ShardOperand>& destination,
                   const std::vector<ShardOperand>& source, const RunOptions& options = {});
  void Release(Operand<CopyPlan> plan);
  Planned<Event> RecordEvent(const Stream* stream = nullptr);
  void WaitEvent(Operand<Event> event, const Stream* stream = nullptr);
  void Synchronize(const Stream* stream = nullptr);

 private:
  friend struct internal::PrivateAccess;
  struct Contents;

  template <typename T>
  std::string Name(Operand<T> operand);
  template <typename T>
  void NoteRelease(Operand<T> operand);
  void Keep(const Stream* stream);

  std::unique_ptr<Contents> contents_;
};

// What a batch did. A batch stops at its first failure and undoes nothing. The result owns the
// objects that the batch made, and releases those that were not copied out with Get. Thread-safe.
class BatchResult {
 public:
  // The failure that stopped the batch, if any.
  const absl::Status& status() const;
  // How many operations are known to have succeeded.
  std::size_t completed() const;

  // Returns what an operation made. Fails with status() if the operation did not succeed, and with
  // Reason::kUnknownHandle if the batch itself released the object.
  absl::StatusOr<Buffer> Get(Planned<Buffer> buffer) const;
  absl::StatusOr<Event> Get(Planned<Event> event) const;
  absl::StatusOr<CopyPlan> Get(Planned<CopyPlan> plan) const;

 private:
  friend struct internal::PrivateAccess;
  struct Contents;
  explicit BatchResult(std::shared_ptr<const Contents> contents) : contents_(std::move(contents)) {}

  std::shared_ptr<const Contents> contents_;
};

}  // namespace gpumemd
