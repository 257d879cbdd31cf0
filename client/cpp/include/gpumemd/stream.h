// Streams and events, which order the daemon's work as CUDA's do. Work that names no stream goes to
// the client's default streams, where it takes effect in the order of the calls, across devices
// too.

#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"

namespace gpumemd {

namespace internal {
class Reference;
struct PrivateAccess;
}  // namespace internal

// A point in a stream. Thread-safe. Copies share one event, which is released with the last of
// them.
class Event {
 public:
  // Moving copies, so a moved-from object stays valid.
  Event(const Event&) = default;
  Event& operator=(const Event&) = default;

  // Another client can wait for the event with Client::BorrowEvent(id) while this one lives.
  const std::string& id() const;

  // Whether the work before the event has finished; an error if that work failed.
  absl::StatusOr<bool> Query() const;
  // Waits for the work before the event, and fails if that work did.
  absl::Status Synchronize() const;

  // Releases the event now, for all copies; streams that wait for it still do. Repeating it is
  // harmless, and it does nothing to a borrowed event.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  explicit Event(std::shared_ptr<internal::Reference> reference)
      : reference_(std::move(reference)) {}

  std::shared_ptr<internal::Reference> reference_;
};

// An ordered queue of work on one device; copies and transfers may involve others. Only events
// order it against other streams, the default ones included. Thread-safe. Copies of this object
// refer to one stream, which is released with the last; its queued work still finishes.
class Stream {
 public:
  // Moving copies, so a moved-from object stays valid.
  Stream(const Stream&) = default;
  Stream& operator=(const Stream&) = default;

  const std::string& id() const;
  const std::string& device() const { return device_; }

  // An event that completes when the work queued so far has.
  absl::StatusOr<Event> RecordEvent() const;
  // Makes later work wait for `event`. Does not block.
  absl::Status WaitEvent(const Event& event) const;
  // Waits for this process's kernels, and then for this stream's work. Reports the first failure of
  // that work, once; until then the stream's later transfers and events fail too.
  absl::Status Synchronize() const;

  // Releases the stream now, for all copies. Repeating it is harmless.
  absl::Status Release() const;

 private:
  friend struct internal::PrivateAccess;
  Stream(std::shared_ptr<internal::Reference> reference, std::string device)
      : reference_(std::move(reference)), device_(std::move(device)) {}

  std::shared_ptr<internal::Reference> reference_;
  std::string device_;
};

}  // namespace gpumemd
