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

// A Shard whose buffer may be planned.
struct ShardOperand {
  Operand<Buffer> buffer;
  std::uint64_t offset = 0;
};

// A list of operations for Client::Run, which does each as the method of the same name would.
// It keeps the objects that it names alive, and may be run many times. Not thread-safe.
// DaemonInfo::limits bounds its length, its size and its downloads.
class Batch {
 public:
  Batch();
  Batch(Batch&&) noexcept;
  Batch& operator=(Batch&&) noexcept;
  ~Batch();

  std::size_t size() const;

  Planned<Buffer> Allocate(std::uint64_t size, const AllocateOptions& options = {});
  Planned<Buffer> View(Operand<Buffer> buffer, const ViewOptions& options = {});
  void Release(Operand<Buffer> buffer);
  // Copies `data` now. Neither of these two reports progress.
  void Upload(Operand<Buffer> buffer, std::span<const std::byte> data,
              const TransferOptions& options = {});
  // Fills `out` during Run.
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

// What a batch did. It stops at its first failure and undoes nothing. The result owns all that was
// made; what nobody takes a copy of goes with it.
class BatchResult {
 public:
  // The failure that stopped the batch, if any.
  const absl::Status& status() const;
  // How many operations are known to have succeeded.
  std::size_t completed() const;

  // An error if the operation did not succeed, or if the batch itself released what it made.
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
