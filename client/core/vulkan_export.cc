#include "client/core/vulkan_export.h"

#include <unistd.h>

#include <algorithm>
#include <tuple>

#include "common/base/vulkan_segments.h"

namespace gpumemd::core {

StatusOr<std::shared_ptr<const VulkanExport>> VulkanExport::Create(Session& session,
                                                                   const char* handle,
                                                                   bool writable,
                                                                   const Exporter& exporter,
                                                                   const StopCheck& check_stop) {
  ASSIGN_OR_RETURN(auto ticket, ExportTicket::Request(session, {{handle}, writable}, exporter));
  const std::vector<ExportedBlock>& blocks = ticket->response().blocks;
  if (blocks.empty()) return Error(Reason::kInvalidArgument, "an empty buffer has no memory");
  if (!IsVulkanDevice(blocks.front().device)) {
    return Error(Reason::kUnsupported, "the buffer is on {}, which is no Vulkan device; map it",
                 blocks.front().device);
  }
  const std::shared_ptr<VulkanExport> made(new VulkanExport(std::move(ticket)));
  RETURN_IF_ERROR(made->ticket_->Redeem(check_stop, [&made](std::size_t, int descriptor) {
    return made->AddAllocations(descriptor);
  }));
  return std::shared_ptr<const VulkanExport>(made);
}

VulkanExport::VulkanExport(std::unique_ptr<ExportTicket> ticket)
    : process_(::getpid()), ticket_(std::move(ticket)) {}

VulkanExport::~VulkanExport() {
  if (process_ != ::getpid()) std::ignore = ticket_.release();
}

Status VulkanExport::AddAllocations(int block_descriptor) {
  const std::uint64_t block_bytes = ticket_->response().blocks.front().size_bytes;
  const ExportedRange& range = ticket_->response().ranges.front();
  ASSIGN_OR_RETURN(auto descriptors, SplitVulkanDescriptor(block_descriptor, block_bytes));
  std::uint64_t start = 0;
  for (const std::uint64_t size : VulkanSegmentSizes(block_bytes)) {
    const std::uint64_t begin = std::max(range.offset_bytes, start);
    const std::uint64_t end = std::min(range.offset_bytes + range.size_bytes, start + size);
    if (begin < end) {
      allocations_.push_back(
          {std::move(descriptors[start / kVulkanSegmentBytes]), size, begin - start, end - begin});
    }
    start += size;
  }
  return OkStatus();
}

}  // namespace gpumemd::core
