#include "server/plan/mover.h"

#include <algorithm>
#include <cstdlib>
#include <tuple>
#include <utility>

#include "common/status.h"
#include "server/sync/wait.h"

namespace gpumemd::server {
namespace {

// The two halves of a copy that goes by way of a dense array.
struct Halves {
  Axes pack;
  Axes unpack;
};

// The array has the order of the source or of the destination. With that of the end on the host,
// the GPU does the permuting.
Halves ByWayOfDense(Axes axes, bool source_order) {
  if (source_order) {
    std::ranges::sort(axes, {}, [](const Axis& axis) {
      return std::tuple(axis.from == 0, std::abs(axis.from), axis.to);
    });
  }
  Halves halves;
  std::int64_t dense = 1;
  for (const Axis& axis : axes) {
    halves.pack.push_back({axis.extent, dense, axis.from});
    halves.unpack.push_back({axis.extent, axis.to, dense});
    dense *= axis.extent;
  }
  return halves;
}

}  // namespace

absl::Status Mover::Start(const StridedCopy& copy, Device& to, Device& from) {
  if (to.IsPeer(from)) {
    ASSIGN_OR_RETURN(Stream* const stream, StreamOn(to));
    return stream->CopyStrided(copy);
  }
  const auto choose_axis =
      from.is_cpu() ? StridedCopy::OutermostInSource : StridedCopy::OutermostInDestination;
  return copy.Split(buffers_.part_bytes, choose_axis,
                    [&](const StridedCopy& part) { return Send(part, to, from); });
}

absl::Status Mover::Finish() {
  if (crossing_) RETURN_IF_ERROR(Receive(*std::exchange(crossing_, std::nullopt)));
  return DrainStreams();
}

absl::StatusOr<Stream*> Mover::StreamOn(Device& device) {
  if (const auto found = streams_.find(&device); found != streams_.end()) {
    return found->second.get();
  }
  ASSIGN_OR_RETURN(auto stream, device.CreateStream());
  return (streams_[&device] = std::move(stream)).get();
}

absl::Status Mover::Send(const StridedCopy& part, Device& to, Device& from) {
  const int slot = crossing_ ? (crossing_->slot + 1) % kSlots : 0;
  RETURN_IF_ERROR(AwaitSlot(slot));
  BlockAddress host = buffers_.host.address + (slot * buffers_.part_bytes);
  const Halves halves = ByWayOfDense(part.axes(), from.is_cpu());
  const StridedCopy pack(host, part.from(), 1, halves.pack);
  const StridedCopy unpack(part.to(), host, 1, halves.unpack);
  // Pinned memory that is dense already takes the place of the slot.
  const bool from_in_place = from.is_cpu() && pack.contiguous() && to.Reach(*part.from().block);
  const bool to_in_place = to.is_cpu() && unpack.contiguous() && from.Reach(*part.to().block);
  if (to_in_place) host = part.to();

  ASSIGN_OR_RETURN(Stream* const stream, StreamOn(from));
  if (from.is_cpu()) {
    if (!from_in_place) RETURN_IF_ERROR(stream->CopyStrided(pack));
  } else if (pack.contiguous()) {
    RETURN_IF_ERROR(Cross(from, host, part.from(), part.bytes()));
  } else {
    const BlockAddress packed = buffers_.gpus.at(&from);
    RETURN_IF_ERROR(stream->CopyStrided({packed, part.from(), 1, halves.pack}));
    RETURN_IF_ERROR(Cross(from, host, packed, part.bytes()));
  }
  if (to_in_place) return absl::OkStatus();
  ASSIGN_OR_RETURN(slot_busy_until_[slot], stream->Record());

  const std::optional<Crossing> earlier = std::exchange(
      crossing_, Crossing{&to, part.to(), from_in_place ? part.from() : host, halves.unpack, slot});
  return earlier ? Receive(*earlier) : absl::OkStatus();
}

absl::Status Mover::Receive(const Crossing& crossing) {
  RETURN_IF_ERROR(AwaitSlot(crossing.slot));
  ASSIGN_OR_RETURN(Stream* const stream, StreamOn(*crossing.device));
  const StridedCopy unpack(crossing.to, crossing.host, 1, crossing.axes);
  if (crossing.device->is_cpu()) return stream->CopyStrided(unpack);
  if (unpack.contiguous()) {
    RETURN_IF_ERROR(Cross(*crossing.device, crossing.to, crossing.host, unpack.bytes()));
  } else {
    const BlockAddress packed = buffers_.gpus.at(crossing.device);
    RETURN_IF_ERROR(Cross(*crossing.device, packed, crossing.host, unpack.bytes()));
    RETURN_IF_ERROR(stream->CopyStrided({crossing.to, packed, 1, crossing.axes}));
  }
  ASSIGN_OR_RETURN(slot_busy_until_[crossing.slot], stream->Record());
  return absl::OkStatus();
}

absl::Status Mover::Cross(Device& gpu, BlockAddress to, BlockAddress from, std::uint64_t size) {
  ASSIGN_OR_RETURN(Stream* const stream, StreamOn(gpu));
  if (gpu.Reach(*to.block) && gpu.Reach(*from.block)) return stream->Copy(to, from, size);
  RETURN_IF_ERROR(Drain(*stream));
  const auto with_device = [&](BlockAddress end) {
    return DeviceAddress{end.block->on_host() ? buffers_.host.device : &gpu, end};
  };
  return CopyStaged(with_device(to), with_device(from), size, *buffers_.staging);
}

absl::Status Mover::AwaitSlot(int slot) {
  const std::shared_ptr<Event> event = std::move(slot_busy_until_[slot]);
  return event ? Await(*event) : absl::OkStatus();
}

absl::Status Mover::DrainStreams() {
  absl::Status status;
  for (const auto& [device, stream] : std::exchange(streams_, {})) {
    status = Drain(*stream, status);
  }
  return status;
}

}  // namespace gpumemd::server
