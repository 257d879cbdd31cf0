// What the public classes are made of, and the library's way into them.

#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "client/cpp/connection.h"

namespace gpumemd::internal {

// One handle, stream or event in the daemon, given back when this is destroyed. Thread-safe.
class Reference {
 public:
  enum class Kind : std::uint8_t { kHandle, kStream, kEvent, kBorrowed };

  // A stream or event fills in only `info.handle`, with its id.
  Reference(std::shared_ptr<Connection> connection, Kind kind, BufferInfo info)
      : connection_(std::move(connection)), kind_(kind), info_(std::move(info)) {}
  Reference(const Reference&) = delete;
  Reference& operator=(const Reference&) = delete;
  ~Reference();

  const std::shared_ptr<Connection>& connection() const { return connection_; }
  const std::string& id() const { return info_.handle; }
  const BufferInfo& info() const { return info_; }

  bool owned() const { return kind_ != Kind::kBorrowed; }
  // Says that the daemon has let go of it already.
  void Disown() { kind_ = Kind::kBorrowed; }

 private:
  const std::shared_ptr<Connection> connection_;
  std::atomic<Kind> kind_;
  const BufferInfo info_;
};

struct Access {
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
  static const auto& OwnerOf(const Mapping& mapping) { return mapping.owner_; }
  static const auto& PlanOf(const auto& batch) { return *batch.plan_; }
};

Buffer AdoptBuffer(std::shared_ptr<Connection> connection, const v1::Buffer& message);
Event AdoptEvent(std::shared_ptr<Connection> connection, std::string id,
                 Reference::Kind kind = Reference::Kind::kEvent);

}  // namespace gpumemd::internal
