#pragma once

#include <memory>
#include <string>

namespace gpumemd {

// Cancels every call and gives no reason, as gRPC does for a moment while a daemon shuts down.
class CancellingServer {
 public:
  explicit CancellingServer(const std::string& address);
  CancellingServer(const CancellingServer&) = delete;
  CancellingServer& operator=(const CancellingServer&) = delete;
  ~CancellingServer();

 private:
  struct Parts;

  const std::unique_ptr<Parts> parts_;
};

}  // namespace gpumemd
