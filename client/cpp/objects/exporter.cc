#include "client/cpp/objects/exporter.h"

#include "client/cpp/session/connection.h"

namespace gpumemd::internal {

core::Exporter ExporterFor(Connection& connection) {
  return [&connection](const core::ExportRequest& asked) -> StatusOr<core::ExportResponse> {
    v1::ExportRequest request;
    request.set_writable(asked.writable);
    for (const char* handle : asked.handles) request.add_handles(handle);
    for (const core::WantedPlace& place : asked.wanted_places) {
      v1::WantedPlace& entry = *request.add_wanted_places();
      entry.set_offset_bytes(place.offset_bytes);
      entry.set_size_bytes(place.size_bytes);
      entry.set_block(place.block);
      entry.set_block_size_bytes(place.block_size_bytes);
      entry.set_block_offset_bytes(place.block_offset_bytes);
    }
    const auto reply = connection.Call<v1::ExportResponse>(request);
    if (!reply.ok()) return FromAbseil(reply.status());
    core::ExportResponse response{reply->ticket(), reply->lock_offset()};
    for (const v1::ExportedBlock& block : reply->blocks()) {
      response.blocks.push_back({block.device(), block.device_uuid(), block.size_bytes()});
    }
    for (const v1::ExportedRange& range : reply->ranges()) {
      response.ranges.push_back({range.block(), range.offset_bytes(), range.size_bytes()});
    }
    return response;
  };
}

}  // namespace gpumemd::internal
