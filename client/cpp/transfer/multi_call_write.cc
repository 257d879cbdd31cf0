#include "client/cpp/transfer/multi_call_write.h"

#include "client/cpp/objects/batch_runner.h"

namespace gpumemd::internal {
namespace {

v1::Operation EndWriteOperation(std::uint64_t id) {
  v1::Operation operation;
  operation.mutable_end_write()->set_write(id);
  return operation;
}

}  // namespace

MultiCallWrite::~MultiCallWrite() {
  for (const std::uint64_t id : open_) connection_.releases().Defer(EndWriteOperation(id), lease_);
}

v1::Write MultiCallWrite::Declare(std::uint64_t offset, std::uint64_t size) {
  v1::Write write;
  write.set_id(open_.emplace_back(connection_.NewWriteId()));
  write.set_offset_bytes(offset);
  write.set_size_bytes(size);
  return write;
}

absl::Status MultiCallWrite::Begin(std::span<const Tensor> destinations) {
  std::vector<v1::Operation> operations;
  for (const auto& [buffer, layout] : destinations) {
    if (layout.size_bytes() == 0) continue;
    v1::BeginWriteRequest& request = *operations.emplace_back().mutable_begin_write();
    request.set_handle(buffer.handle());
    *request.mutable_write() =
        Declare(layout.begin_byte(), layout.end_byte() - layout.begin_byte());
  }
  return RunOperations(connection_, operations);
}

absl::Status MultiCallWrite::End() {
  std::vector<v1::Operation> operations;
  operations.reserve(open_.size());
  for (const std::uint64_t id : open_) operations.push_back(EndWriteOperation(id));
  RETURN_IF_ERROR(RunOperations(connection_, operations));
  open_.clear();
  return absl::OkStatus();
}

}  // namespace gpumemd::internal
