#include "server/device/device.h"

#include "common/status.h"
#include "server/sync/wait.h"

namespace gpumemd::server {

absl::StatusOr<UniqueFd> Block::Export(bool /*writable*/) const {
  return Error(Reason::kUnsupported, "this memory is the daemon's alone");
}

absl::Status Stream::RunPacking(const packing::Call<BlockAddress>& /*call*/) {
  return Error(Reason::kUnsupported, "the device has no packing kernels");
}

absl::Status Await(Event& event) {
  absl::StatusOr<bool> done = false;
  RETURN_IF_ERROR(PollUntil(Uninterrupted, [&] { return (done = event.Done()).value_or(true); }));
  return done.status();
}

absl::Status Drain(Stream& stream, absl::Status status) {
  const auto event = stream.Record();
  status.Update(event.ok() ? Await(**event) : event.status());
  return status;
}

}  // namespace gpumemd::server
