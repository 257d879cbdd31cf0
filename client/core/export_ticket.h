#pragma once

#include <functional>
#include <memory>

#include "client/core/session.h"

namespace gpumemd::core {

// Owns the ticket of one Export call, and releases it in the daemon on destruction.
class ExportTicket {
 public:
  // Makes the Export call, and checks that the response matches the request.
  static StatusOr<std::unique_ptr<ExportTicket>> Request(Session& session,
                                                         const ExportRequest& request,
                                                         const Exporter& exporter);

  ExportTicket(std::shared_ptr<DescriptorClient> descriptors, ExportResponse response)
      : descriptors_(std::move(descriptors)), response_(std::move(response)) {}
  ExportTicket(const ExportTicket&) = delete;
  ExportTicket& operator=(const ExportTicket&) = delete;
  ~ExportTicket() { descriptors_->Release(response_.ticket); }

  // It has a range for each handle, in one of its blocks unless it is empty.
  const ExportResponse& response() const { return response_; }

  // Passes the descriptor of each block to `use`, with its index.
  Status Redeem(const StopCheck& check_stop, const std::function<Status(std::size_t, int)>& use) {
    return descriptors_->Map(response_, check_stop, use);
  }

 private:
  const std::shared_ptr<DescriptorClient> descriptors_;
  const ExportResponse response_;
};

}  // namespace gpumemd::core
