// What the public classes are made of, and the library's way into them.

#pragma once

#include <atomic>
#include <forward_list>
#include <memory>
#include <mutex>
#include <utility>

#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

// One handle, stream, event, plan or claim in the daemon, given back when this is destroyed.
// Thread-safe.
class Reference {
 public:
  enum class Kind : std::uint8_t { kHandle, kStream, kEvent, kPlan, kClaim };

  // For kinds other than kHandle, only `info.handle` is set: to the object's id.
  Reference(std::shared_ptr<Connection> connection, Kind kind, BufferInfo info)
      : connection_(std::move(connection)),
        kind_(kind),
        size_(info.size_bytes),
        lease_(&connection_->lease()),
        ids_{std::move(info.handle)},
        device_(std::move(info.device)),
        pinned_(info.pinned) {}
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  const std::shared_ptr<Connection>& connection() const { return connection_; }
  const std::string& id() const;
  std::uint64_t size() const { return size_; }
  std::string device() const;
  bool pinned() const;
  // Notes where the daemon says that the memory is now.
  void Update(const BufferInfo& info);

  bool owned() const { return owned_; }
  // Says that it is another client's, or that the daemon has let go of it already.
  void Disown() { owned_ = false; }
  // Gives it back now, if it is owned. That is harmless if its lease has gone.
  absl::Status Release();

  // Whether it is of the connection's current lease.
  bool current() const;
  // Exchanges handles and leases with `other`, which refers to the same memory and has no other
  // user.
  void SwapHandles(Reference& other);
  // Makes CheckUsable fail with `cause`, which is more precise than the daemon's error would be.
  void MarkLost(absl::Status cause);
  absl::Status CheckUsable() const;

 private:
  const std::shared_ptr<Connection> connection_;
  const Kind kind_;
  const std::uint64_t size_;
  std::atomic<bool> owned_ = true;

  mutable std::mutex mutex_;  // Guards what follows.
  const Lease* lease_;
  // The newest first. The others stay for whoever still refers to what id() returned.
  std::forward_list<std::string> ids_;
  std::string device_;
  bool pinned_;
  absl::Status loss_;
};

// The friend through which the library constructs the public classes and reaches their members.
struct PrivateAccess {
  template <typename T, typename... Args>
  static T Make(Args&&... args) {
    return T(std::forward<Args>(args)...);
  }
  template <typename T>
  static const std::shared_ptr<Reference>& ReferenceOf(const T& object) {
    return object.reference_;
  }
  template <typename T>
  static auto NewContents() {
    return std::make_shared<typename T::Contents>();
  }
  // For a class that is a reference and perhaps more.
  template <typename T, typename... More>
  static T Adopt(std::shared_ptr<Connection> connection, Reference::Kind kind, std::string id,
                 More&&... more) {
    return T(std::make_shared<Reference>(std::move(connection), kind, BufferInfo{std::move(id)}),
             std::forward<More>(more)...);
  }
  static const auto& ContentsOf(const auto& object) { return *object.contents_; }
  static const auto& OwnerOf(const Mapping& mapping) { return mapping.owner_; }
};

inline absl::Status CheckUsable(const Buffer& buffer) {
  return PrivateAccess::ReferenceOf(buffer)->CheckUsable();
}

const std::shared_ptr<Connection>& ConnectionOf(const Bundle& bundle);
inline const std::shared_ptr<Connection>& ConnectionOf(const Buffer& buffer) {
  return PrivateAccess::ReferenceOf(buffer)->connection();
}
inline const std::shared_ptr<Connection>& ConnectionOf(const Tensor& tensor) {
  return ConnectionOf(tensor.buffer);
}
inline Client ClientOf(const Buffer& buffer) {
  return PrivateAccess::Make<Client>(ConnectionOf(buffer));
}

// A unary call that holds nothing from before a restart, and is safe to repeat after one.
template <typename Response>
absl::StatusOr<Response> CallRecovering(const std::shared_ptr<Connection>& connection,
                                        const google::protobuf::Message& request) {
  return Recovering(connection, [&] { return connection->Call<Response>(request); });
}

CopyPlan AdoptPlan(std::shared_ptr<Connection> connection,
                   const v1::CreateCopyPlanResponse& message);
Buffer AdoptBuffer(std::shared_ptr<Connection> connection, const v1::Buffer& message);
Event AdoptEvent(std::shared_ptr<Connection> connection, std::string id);

}  // namespace gpumemd::internal
