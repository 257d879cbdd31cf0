#include "gpumemd/stream.h"

#include "client/cpp/reference.h"
#include "client/cpp/requests.h"

namespace gpumemd {
namespace {

absl::StatusOr<bool> QueryEvent(const internal::Reference& event, bool wait) {
  v1::QueryEventRequest request;
  request.set_event(event.id());
  request.set_wait(wait);
  ASSIGN_OR_RETURN(const auto response, event.connection()->Call<v1::QueryEventResponse>(request));
  return response.complete();
}

}  // namespace

const std::string& Event::id() const { return reference_->id(); }

absl::StatusOr<bool> Event::Query() const { return QueryEvent(*reference_, /*wait=*/false); }

absl::Status Event::Synchronize() const { return QueryEvent(*reference_, /*wait=*/true).status(); }

const std::string& Stream::id() const { return reference_->id(); }

absl::StatusOr<Event> Stream::RecordEvent() const {
  const auto& connection = reference_->connection();
  ASSIGN_OR_RETURN(const auto response,
                   connection->Call<v1::RecordEventResponse>(internal::RecordEventRequest(this)));
  return AdoptEvent(connection, response.event());
}

absl::Status Stream::WaitEvent(const Event& event) const {
  return reference_->connection()
      ->Call<v1::WaitEventResponse>(internal::WaitEventRequest(event.id(), this))
      .status();
}

absl::Status Stream::Synchronize() const {
  RETURN_IF_ERROR(reference_->connection()->mapper().FinishKernels());
  return reference_->connection()
      ->Call<v1::SynchronizeResponse>(internal::SynchronizeRequest(this))
      .status();
}

}  // namespace gpumemd
