#pragma once

#include <memory>

#include "server/device/block.h"

namespace gpumemd::server {

// Host memory that no other process can map. Every GPU's driver can pin it, whereas AMD's refuses
// memory that has a file behind it, as a HostBlock has.
class PrivateBlock final : public Block {
 public:
  // It is committed when made.
  static absl::StatusOr<std::unique_ptr<Block>> Create(std::uint64_t size);
  ~PrivateBlock() override;

 private:
  using Block::Block;
};

}  // namespace gpumemd::server
