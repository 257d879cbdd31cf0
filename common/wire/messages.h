// Conversions between the protocol's messages and the plain types that both sides use.

#pragma once

#include "absl/status/statusor.h"
#include "gpumemd/copy_layout.h"
#include "gpumemd/info.h"
#include "gpumemd/tensor_layout.h"
#include "gpumemd/v1/batch.pb.h"
#include "gpumemd/v1/bundle.pb.h"
#include "gpumemd/v1/daemon.pb.h"

namespace gpumemd::wire {

v1::GetInfoResponse ToProto(const DaemonInfo& info);
v1::Device ToProto(const DeviceInfo& info);
v1::GetUsageResponse ToProto(const Usage& usage);
v1::LeaseInfo ToProto(const LeaseInfo& info);
v1::DescribeBundleResponse ToProto(const BundleDescription& description);
v1::Buffer ToProto(const BufferInfo& info);
v1::BundleInfo ToProto(const BundleInfo& info);
v1::TensorLayout ToProto(const TensorLayout& layout);
v1::CreateCopyPlanRequest ToProto(const CopySpec& spec);
// Without the plan's id.
v1::CreateCopyPlanResponse ToProto(const CopyPlanInfo& info);
v1::Failure ToProto(const absl::Status& status);

DaemonInfo FromProto(const v1::GetInfoResponse& message);
DeviceInfo FromProto(const v1::Device& message);
Usage FromProto(const v1::GetUsageResponse& message);
LeaseInfo FromProto(const v1::LeaseInfo& message);
BundleDescription FromProto(const v1::DescribeBundleResponse& message);
BufferInfo FromProto(const v1::Buffer& message);
BundleInfo FromProto(const v1::BundleInfo& message);
// Of the file's bytes in its handle.
absl::StatusOr<TensorLayout> FromProto(const v1::File& file);
v1::File ToProto(const std::string& path, const std::string& handle, const TensorLayout& bytes);
absl::StatusOr<TensorLayout> FromProto(const v1::TensorLayout& message);
CopySpec FromProto(const v1::CreateCopyPlanRequest& message);
CopyPlanInfo FromProto(const v1::CreateCopyPlanResponse& message);
absl::Status FromProto(const v1::Failure& message);

}  // namespace gpumemd::wire
