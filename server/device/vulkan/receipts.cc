#include "server/device/vulkan/receipts.h"

#include <cstring>

#include "common/status.h"
#include "server/device/cpu/private_block.h"

namespace gpumemd::server::vulkan {

absl::StatusOr<std::unique_ptr<Receipts>> Receipts::Create(
    const std::shared_ptr<Context>& context) {
  ASSIGN_OR_RETURN(auto words, PrivateBlock::Create(kBlockBytes));
  std::unique_ptr<Receipts> receipts(new Receipts(std::move(words)));
  ASSIGN_OR_RETURN(const auto segments, receipts->words_.SegmentsIn(context));
  receipts->buffer_ = segments.front().buffer();
  return receipts;
}

std::uint32_t Receipts::Append(Commands& commands) {
  const std::uint32_t number = ++last_;
  commands.Fill(buffer_, OffsetOf(number), sizeof number, number);
  commands.ShowToHost();
  return number;
}

bool Receipts::Has(std::uint32_t number) const {
  return std::memcmp(words_.host_data() + OffsetOf(number), &number, sizeof number) == 0;
}

}  // namespace gpumemd::server::vulkan
