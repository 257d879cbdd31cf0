#include "gpumemd/copy_plan.h"

#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"

namespace gpumemd {

absl::StatusOr<CopyPlan> Client::CreateCopyPlan(const CopySpec& spec) const {
  ASSIGN_OR_RETURN(const auto request, internal::CreateCopyPlanRequest(spec));
  ASSIGN_OR_RETURN(const auto response,
                   internal::CallRecovering<v1::CreateCopyPlanResponse>(connection_, request));
  return AdoptPlan(connection_, response);
}

absl::Status CopyPlan::Run(const std::vector<Shard>& destination, const std::vector<Shard>& source,
                           const RunOptions& options) const {
  v1::RunCopyPlanRequest request = internal::RunCopyPlanRequest(reference_->id(), options);
  for (const Shard& shard : destination) {
    *request.add_destination() = internal::ShardMessage(shard.buffer.handle(), shard.offset);
  }
  for (const Shard& shard : source) {
    *request.add_source() = internal::ShardMessage(shard.buffer.handle(), shard.offset);
  }
  return reference_->connection()->Call<v1::RunCopyPlanResponse>(request).status();
}

absl::Status CopyPlan::Release() const { return reference_->Release(); }

}  // namespace gpumemd
