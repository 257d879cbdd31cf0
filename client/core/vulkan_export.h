#pragma once

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "client/core/export_ticket.h"

namespace gpumemd::core {

// The descriptors of the allocations that a buffer on a Vulkan device lies in. The daemon counts
// the buffer as mapped until this is destroyed, except in a forked child. It needs no session once
// it is made.
class VulkanExport {
 public:
  struct Allocation {
    UniqueFd descriptor;
    std::uint64_t size;
    // The buffer's part of it.
    std::uint64_t offset;
    std::uint64_t length;
  };

  static StatusOr<std::shared_ptr<const VulkanExport>> Create(Session& session, const char* handle,
                                                              bool writable,
                                                              const Exporter& exporter,
                                                              const StopCheck& check_stop = {});
  VulkanExport(const VulkanExport&) = delete;
  VulkanExport& operator=(const VulkanExport&) = delete;
  ~VulkanExport();

  // As the daemon names it.
  const std::string& device() const { return ticket_->response().blocks.front().device; }
  // In the order of the buffer's bytes.
  const std::vector<Allocation>& allocations() const { return allocations_; }

 private:
  explicit VulkanExport(std::unique_ptr<ExportTicket> ticket);

  Status AddAllocations(int block_descriptor);

  const pid_t process_;
  std::unique_ptr<ExportTicket> ticket_;
  std::vector<Allocation> allocations_;
};

}  // namespace gpumemd::core
