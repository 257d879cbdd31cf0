#include "server/transfer/copy_and_memset.h"

#include <algorithm>

#include "common/status.h"
#include "server/transfer/staging_pipeline.h"

namespace gpumemd::server {
namespace {

// One end of a copy, as queued work holds it.
struct End : DeviceAddress {
  explicit End(const View& view)
      : DeviceAddress{&view.device(), view.address()}, allocation(view.storage()->allocation()) {}

  std::shared_ptr<Allocation> allocation;
};

}  // namespace

absl::StatusOr<Pattern> Pattern::For(const View& target, std::uint32_t value, std::uint32_t width) {
  if (width != 1 && width != 2 && width != 4) {
    return Error(Reason::kInvalidArgument, "a memset value has 1, 2 or 4 bytes, not {}", width);
  }
  if (width < 4 && value >> (8 * width) != 0) {
    return Error(Reason::kInvalidArgument, "the memset value {} does not fit {} byte(s)",
                 fmt::format("{:#x}", value), width);
  }
  if (target.offset() % width != 0 || target.size() % width != 0) {
    return Error(Reason::kInvalidArgument,
                 "a memset of {}-byte values needs a size and a place in the storage that are "
                 "multiples of {}; they are {} and {}",
                 width, width, target.size(), target.offset());
  }
  return Pattern(value, static_cast<int>(width));
}

Operation MemsetOperation(const View& target, Pattern pattern) {
  return {.issue =
              [to = End(target), size = target.size(), pattern](Stream& stream) {
                return stream.Memset(to.address, size, pattern.value(), pattern.width());
              },
          .slow = IsSlow(target.device(), target.size()),
          .needs = {target.storage()->zeroed()}};
}

Device& CopyDevice(const View& to, const View& from) {
  return to.device().is_cpu() && !from.device().is_cpu() ? from.device() : to.device();
}

Operation CopyOperation(const View& to_view, const View& from_view, Device& device,
                        const std::shared_ptr<StagingPool>& staging) {
  End to(to_view);
  End from(from_view);
  const std::uint64_t size = from_view.size();
  Operation operation{.slow = IsSlow(device, size),
                      .needs = {to_view.storage()->zeroed(), from_view.storage()->zeroed()}};

  // The most that one copy of the device's may move: a GPU's ranges must not overlap.
  std::uint64_t step = size;
  if (to.allocation == from.allocation && !device.is_cpu()) {
    step = std::min<std::uint64_t>(
        size, std::abs(static_cast<std::int64_t>(to.address.offset - from.address.offset)));
  }
  const bool reachable =
      device.Reach(to.allocation->block()) && device.Reach(from.allocation->block());

  if (to.address == from.address) {
    operation.issue = [](Stream&) { return absl::OkStatus(); };
  } else if (reachable && (step == size || step >= StagingPool::kSlotBytes)) {
    operation.slow = operation.slow || step < size;
    operation.issue = [to = std::move(to), from = std::move(from), size, step](Stream& stream) {
      return InSteps(to.address, from.address, size, step,
                     [&](std::uint64_t offset, std::uint64_t length) {
                       return stream.Copy(to.address + offset, from.address + offset, length);
                     });
    };
  } else {
    operation.slow = true;
    operation.issue = [to = std::move(to), from = std::move(from), size, staging](Stream&) {
      return CopyStaged(to, from, size, *staging);
    };
  }
  return operation;
}

}  // namespace gpumemd::server
