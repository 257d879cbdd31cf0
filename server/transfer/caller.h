#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "server/transfer/download.h"
#include "server/transfer/engine.h"
#include "server/transfer/upload.h"

namespace gpumemd::server {

// A range of a handle. Without a size it runs to the end.
struct Extent {
  std::string_view handle;
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> size;
};

// Where work is queued: an empty stream means the default ones.
struct Ordering {
  std::string_view stream;
  bool wait = false;
};

// A write that takes several calls; Write in memory.proto documents it.
struct WholeWrite {
  std::uint64_t id = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
};

// AllocateRequest documents these.
struct StorageOptions {
  bool pinned = false;
  bool staging = false;
  bool dedicated = false;
  bool for_bundle = false;
};

struct CreatedStream {
  std::string id;
  std::string device;
};

struct OpenedBundle {
  BundleInfo info;
  std::shared_ptr<const Manifest> manifest;
  std::vector<BufferInfo> buffers;
  std::shared_ptr<Charge> charge = nullptr;  // For `buffers`.
};

// A claim's id, or the bundle that makes one needless, or neither.
using Claimed = std::variant<std::monostate, std::string, BundleInfo>;

// What one call may do on behalf of a lease. Each method is the core of the RPC of its name, which
// service.proto documents. Not thread-safe, but a lease may have many callers at once.
class Caller {
 public:
  // All three must outlive the caller.
  Caller(Engine& engine, Lease& lease, Interrupt interrupt)
      : engine_(engine), lease_(lease), interrupt_(interrupt) {}

  Engine& engine() const { return engine_; }
  Lease& lease() const { return lease_; }
  Interrupt interrupt() const { return interrupt_; }
  // What the call makes is remembered under this number, for Abandon.
  void set_sequence_number(std::uint64_t number) { sequence_number_ = number; }

  absl::Status Abandon(std::uint64_t call);

  absl::StatusOr<BufferInfo> Allocate(std::uint64_t size, std::string_view device,
                                      StorageOptions options = {});
  absl::StatusOr<BufferInfo> Retain(const Extent& extent, bool read_only);
  absl::Status Release(std::string_view handle);
  absl::StatusOr<BufferInfo> Describe(std::string_view handle);

  absl::Status BeginWrite(std::string_view handle, const WholeWrite& write);
  absl::StatusOr<Upload> BeginUpload(const Extent& extent, std::string_view stream,
                                     std::optional<WholeWrite> part_of = {});
  absl::StatusOr<Download> BeginDownload(const Extent& extent, std::string_view stream);
  absl::Status Memset(const Extent& extent, std::uint32_t value, std::uint32_t width,
                      Ordering ordering);
  absl::Status Copy(std::string_view to, std::uint64_t to_offset, const Extent& from,
                    Ordering ordering, std::optional<WholeWrite> part_of = {});
  absl::Status Synchronize(std::string_view stream);

  absl::StatusOr<CreatedStream> CreateStream(std::string_view device);
  absl::Status DestroyStream(std::string_view stream);
  absl::StatusOr<std::string> RecordEvent(std::string_view stream);
  absl::Status WaitEvent(std::string_view event, std::string_view stream);
  absl::StatusOr<bool> QueryEvent(std::string_view event, bool wait);
  absl::Status DropEvent(std::string_view event);

  absl::Status DestroyCopyPlan(std::string_view plan);

  absl::StatusOr<OpenedBundle> Open(const std::string& name);
  absl::StatusOr<Claimed> TakeClaim(const std::string& name, BundleTable::Deadline deadline);
  absl::Status DropClaim(std::string_view claim);
  absl::StatusOr<std::optional<BundleInfo>> WaitForVersion(const std::string& name,
                                                           std::uint64_t after,
                                                           BundleTable::Deadline deadline);

  // The parts that the methods above are made of, for larger operations.
  absl::StatusOr<View> FindHandle(std::string_view handle) const;
  absl::StatusOr<View> NewStorage(std::uint64_t size, std::string_view device,
                                  StorageOptions options = {});
  // The default streams have no device.
  absl::StatusOr<UserStream> FindStream(std::string_view stream) const;
  // Gives the lease an object, and returns its id.
  template <typename T>
  absl::StatusOr<std::string> Add(T object) {
    return lease_.Add(std::move(object), sequence_number_);
  }
  absl::StatusOr<Plan> FindPlan(std::string_view plan) const;
  BundleTable::Key KeyOf(const std::string& name) const { return {lease_.options().tenant, name}; }
  void Count(Transfer kind, std::uint64_t bytes) const {
    lease_.tenant().transferred(kind) += bytes;
  }
  absl::Status AwaitEarlierWork(const View& view, std::string_view stream);
  absl::Status CopyViews(const View& to, const View& from, Ordering ordering);

 private:
  template <typename T>
  absl::StatusOr<Id> ParseOwn(std::string_view text) const;
  template <typename T>
  absl::StatusOr<T> FindOwn(std::string_view text) const;
  template <typename T>
  absl::StatusOr<T> FindInTenant(std::string_view text) const;
  template <typename T>
  absl::Status Remove(std::string_view text);

  absl::StatusOr<BufferInfo> AddHandle(View view);
  absl::Status SubmitWrite(const View& target, Timeline& timeline, Device& device,
                           absl::FunctionRef<Operation()> make, bool wait);

  Engine& engine_;
  Lease& lease_;
  Interrupt interrupt_;
  std::uint64_t sequence_number_ = 0;
};

}  // namespace gpumemd::server
