// The requests for the library's options, shared by single calls and batches.

#pragma once

#include <string>

#include "gpumemd/buffer.h"
#include "gpumemd/copy_plan.h"
#include "gpumemd/v1/memory.pb.h"
#include "gpumemd/v1/plan.pb.h"

namespace gpumemd::internal {

// Whether its call can give the lease a handle, stream, event, plan, claim or ticket.
bool CreatesObjects(const google::protobuf::Message& request);

v1::AllocateRequest AllocateRequest(std::uint64_t size, const AllocateOptions& options);
v1::RetainRequest RetainRequest(std::string handle, const ViewOptions& options);
v1::ReleaseRequest ReleaseRequest(std::string handle);
// Without the data.
v1::UploadRequest UploadRequest(std::string handle, std::uint64_t offset, std::uint64_t size,
                                const Stream* stream);
v1::DownloadRequest DownloadRequest(std::string handle, std::uint64_t offset, std::uint64_t size,
                                    const Stream* stream);
v1::MemsetRequest MemsetRequest(std::string handle, std::uint32_t value,
                                const MemsetOptions& options);
v1::CopyRequest CopyRequest(std::string destination, std::string source,
                            const CopyOptions& options);
// Fails if a device's name cannot be sent.
absl::StatusOr<v1::CreateCopyPlanRequest> CreateCopyPlanRequest(CopySpec spec);
// Without the shards.
v1::RunCopyPlanRequest RunCopyPlanRequest(std::string plan, const RunOptions& options);
v1::Shard ShardMessage(std::string handle, std::uint64_t offset);
v1::SynchronizeRequest SynchronizeRequest(const Stream* stream);
v1::RecordEventRequest RecordEventRequest(const Stream* stream);
v1::WaitEventRequest WaitEventRequest(std::string event, const Stream* stream);

}  // namespace gpumemd::internal
