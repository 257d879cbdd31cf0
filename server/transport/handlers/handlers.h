// The operations on memory and streams, as calls of their own or as parts of a Batch. Each handler
// parses its request, calls one method of the core, and fills the response.

#pragma once

#include <string>
#include <string_view>

#include "gpumemd/v1/batch.pb.h"
#include "server/operations/copies.h"
#include "server/operations/plans.h"

namespace gpumemd::server {

// Name and field of each operation that is a unary call.
#define GPUMEMD_UNARY_OPERATIONS(F)     \
  F(Allocate, allocate)                 \
  F(Retain, retain)                     \
  F(Release, release)                   \
  F(Describe, describe)                 \
  F(Memset, memset)                     \
  F(Copy, copy)                         \
  F(Synchronize, synchronize)           \
  F(CreateStream, create_stream)        \
  F(DestroyStream, destroy_stream)      \
  F(RecordEvent, record_event)          \
  F(WaitEvent, wait_event)              \
  F(QueryEvent, query_event)            \
  F(DropEvent, drop_event)              \
  F(CreateCopyPlan, create_copy_plan)   \
  F(RunCopyPlan, run_copy_plan)         \
  F(DestroyCopyPlan, destroy_copy_plan) \
  F(DropClaim, drop_claim)              \
  F(BeginWrite, begin_write)            \
  F(EndWrite, end_write)                \
  F(Abandon, abandon)

// Runs one call's operations. Not thread-safe.
class Handlers {
 public:
  explicit Handlers(Caller& caller) : caller_(caller) {}

#define GPUMEMD_DECLARE(Name, field) \
  absl::Status Handle(const v1::Name##Request& request, v1::Name##Response& response);
  GPUMEMD_UNARY_OPERATIONS(GPUMEMD_DECLARE)
  GPUMEMD_DECLARE(Batch, batch)
  GPUMEMD_DECLARE(Export, export)

  absl::StatusOr<Upload> BeginUpload(const v1::UploadHeader& header);
  absl::StatusOr<Download> BeginDownload(const v1::DownloadRequest& request);

 private:
  // Whole transfers, as a batch has them.
  GPUMEMD_DECLARE(Upload, upload)
  GPUMEMD_DECLARE(Download, download)
#undef GPUMEMD_DECLARE

  absl::Status Handle(const v1::Operation& operation, v1::Result& result);
  // `id` itself, or what "$N" stands for in a batch.
  absl::StatusOr<std::string_view> Resolve(const std::string& id) const;
  template <typename Request>
  absl::StatusOr<Extent> ExtentOf(const Request& request) const;
  absl::StatusOr<std::vector<ShardHandle>> ShardsOf(
      const google::protobuf::RepeatedPtrField<v1::Shard>& shards) const;

  Caller& caller_;
  const v1::BatchResponse* batch_ = nullptr;
  std::uint64_t downloaded_bytes_ = 0;
};

}  // namespace gpumemd::server
