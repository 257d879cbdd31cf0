#include "common/status.h"

#include "absl/strings/cord.h"

namespace gpumemd {
namespace {

constexpr const char* kReasonPayload = "gpumemd/reason";

}  // namespace

absl::Status StatusConverter<absl::Status>::Convert(const Status& status) {
  if (status.ok()) return absl::OkStatus();
  absl::Status converted(static_cast<absl::StatusCode>(StatusCodeOf(status.reason())),
                         status.message());
  converted.SetPayload(kReasonPayload, absl::Cord(std::string(ReasonName(status.reason()))));
  return converted;
}

Status FromAbseil(const absl::Status& status) {
  return status.ok() ? OkStatus() : Status(ReasonOf(status), MessageOf(status));
}

Reason ReasonOf(const absl::Status& status) {
  const auto payload = status.GetPayload(kReasonPayload);
  return payload ? ParseReason(std::string(*payload)) : Reason::kUnknown;
}

std::string MessageOf(const absl::Status& status) { return std::string(status.message()); }

absl::Status Annotate(const absl::Status& status, std::string_view context) {
  return Annotate(FromAbseil(status), context);
}

}  // namespace gpumemd
