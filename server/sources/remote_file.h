#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "common/format/file.h"
#include "server/sources/remote_object.h"

namespace gpumemd::server {

// A file of a store. It keeps its head, which grows to all that Read is asked for: headers, and
// files that are read whole.
class RemoteFile final : public format::File {
 public:
  struct Context {
    HttpSession& session;
    ObjectStore& store;
    // Called before a file fetches its own head, so that those of others can come at the same time.
    std::function<void()> before_first_read;
  };

  // `context` keeps what it refers to alive. `listed` is as for RemoteObject; without it, FetchHead
  // must succeed before any other call.
  RemoteFile(std::shared_ptr<const Context> context, std::string shown, const std::string& path,
             std::optional<Object> listed);

  // Makes the first request, unless that is done.
  absl::Status FetchHead() const;

  std::uint64_t size() const override { return version().size; }
  StatusOr<std::string> Read(std::uint64_t offset, std::size_t size) const override;
  Access access() const override;
  std::unique_ptr<format::FileReader> OpenReader(std::uint64_t end) const override;
  std::unique_ptr<format::Verifier> NewVerifier() const override;

  std::string identity() const override;
  // Each response has already been checked against the first.
  Status ExpectUnchanged() const override { return OkStatus(); }
  format::Stamps ExamineStamps() const override;

 private:
  class Reader;
  using Head = std::shared_ptr<const std::string>;

  Object version() const { return object_.version().value_or(Object()); }
  absl::StatusOr<std::string> RequestHead(Backoff& backoff) const;
  // Called with mutex_ held.
  absl::Status SetHead(std::string bytes) const;

  const std::shared_ptr<const Context> context_;
  const std::string place_;
  mutable RemoteObject object_;

  mutable std::mutex mutex_;  // Guards what follows, and is held while that is fetched.
  mutable Head head_;
  mutable absl::Status head_failure_;
};

}  // namespace gpumemd::server
