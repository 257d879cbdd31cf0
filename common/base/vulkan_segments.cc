#include "common/base/vulkan_segments.h"

#include <sys/socket.h>

#include <algorithm>
#include <array>

#include "common/base/descriptor_socket.h"

namespace gpumemd {
namespace {

constexpr std::string_view kSegmentsText = "segments";

}  // namespace

std::vector<std::uint64_t> VulkanSegmentSizes(std::uint64_t block_bytes) {
  std::vector<std::uint64_t> sizes;
  for (; block_bytes > 0; block_bytes -= sizes.back()) {
    sizes.push_back(std::min(block_bytes, kVulkanSegmentBytes));
  }
  return sizes;
}

// Descriptors in a socket count against the limits of all of the user's processes, so the many
// small blocks do without one.
StatusOr<UniqueFd> JoinVulkanDescriptors(std::vector<UniqueFd> segments) {
  if (segments.size() == 1) return std::move(segments.front());
  if (segments.size() > kDescriptorsPerPacket) {
    return Error(Reason::kUnsupported, "a Vulkan buffer of more than {} GiB cannot be exported",
                 kDescriptorsPerPacket);
  }
  std::array<int, 2> ends{};
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    return SystemError("exporting GPU memory");
  }
  const UniqueFd sender(ends[0]);
  UniqueFd receiver(ends[1]);
  RETURN_IF_ERROR(SendPacket(sender.get(), kSegmentsText, segments));
  return receiver;
}

StatusOr<std::vector<UniqueFd>> SplitVulkanDescriptor(int block, std::uint64_t block_bytes) {
  const std::size_t count = VulkanSegmentSizes(block_bytes).size();
  if (count == 1) {
    std::vector<UniqueFd> only;
    if (only.emplace_back(DuplicateFd(block))) return only;
    return SystemError("importing GPU memory");
  }
  StatusOr<Packet> packet = ReceivePacket(block, MSG_PEEK | MSG_DONTWAIT);
  RETURN_IF_ERROR(Annotate(packet.status(), "cannot read a Vulkan block's descriptors"));
  if (packet->text != kSegmentsText || packet->descriptors.size() != count) {
    return Error(Reason::kInvalidArgument, "the descriptor is not of {} bytes of Vulkan memory",
                 block_bytes);
  }
  return std::move(packet->descriptors);
}

}  // namespace gpumemd
