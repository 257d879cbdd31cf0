#include "gpumemd/copy_plan.h"

#include "client/cpp/reference.h"
#include "client/cpp/requests.h"
#include "common/wire/messages.h"

namespace gpumemd {

absl::StatusOr<CopyPlan> Client::CreateCopyPlan(const CopySpec& spec) const {
  for (const CopyLayout* layout : {&spec.destination, &spec.source}) {
    for (const std::string& device : layout->devices)
      RETURN_IF_ERROR(ExpectUtf8("a device", device));
  }
  ASSIGN_OR_RETURN(const auto response,
                   connection_->Call<v1::CreateCopyPlanResponse>(wire::ToProto(spec)));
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

}  // namespace gpumemd
