// Streams and events. A Client's methods are those of a Stream, for its default streams.

#include "gpumemd/stream.h"

#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"

namespace gpumemd {
namespace {

using internal::Connection;
using internal::PrivateAccess;
using internal::Reference;

absl::StatusOr<bool> QueryEvent(const Reference& event, bool wait) {
  RETURN_IF_ERROR(ExpectUtf8("the event", event.id()));  // A borrowed one may be anything.
  v1::QueryEventRequest request;
  request.set_event(event.id());
  request.set_wait(wait);
  ASSIGN_OR_RETURN(const auto response, event.connection()->Call<v1::QueryEventResponse>(request));
  return response.complete();
}

absl::StatusOr<Event> RecordIn(const std::shared_ptr<Connection>& connection,
                               const Stream* stream) {
  ASSIGN_OR_RETURN(const auto response,
                   connection->Call<v1::RecordEventResponse>(internal::RecordEventRequest(stream)));
  return AdoptEvent(connection, response.event());
}

absl::Status WaitIn(Connection& connection, const Stream* stream, const Event& event) {
  RETURN_IF_ERROR(ExpectUtf8("the event", event.id()));
  return connection.Call<v1::WaitEventResponse>(internal::WaitEventRequest(event.id(), stream))
      .status();
}

absl::Status Drain(Connection& connection, const Stream* stream) {
  RETURN_IF_ERROR(WaitForKernels(connection));
  return connection.Call<v1::SynchronizeResponse>(internal::SynchronizeRequest(stream)).status();
}

}  // namespace

const std::string& Event::id() const { return reference_->id(); }

absl::StatusOr<bool> Event::Query() const { return QueryEvent(*reference_, /*wait=*/false); }

absl::Status Event::Synchronize() const { return QueryEvent(*reference_, /*wait=*/true).status(); }

absl::Status Event::Release() const { return reference_->Release(); }

const std::string& Stream::id() const { return reference_->id(); }

absl::StatusOr<Event> Stream::RecordEvent() const {
  return RecordIn(reference_->connection(), this);
}

absl::Status Stream::WaitEvent(const Event& event) const {
  return WaitIn(*reference_->connection(), this, event);
}

absl::Status Stream::Synchronize() const { return Drain(*reference_->connection(), this); }

absl::Status Stream::Release() const { return reference_->Release(); }

absl::StatusOr<Stream> Client::CreateStream(std::string_view device) const {
  RETURN_IF_ERROR(ExpectUtf8("the device", device));
  v1::CreateStreamRequest request;
  request.set_device(std::string(device));
  ASSIGN_OR_RETURN(const auto response,
                   internal::CallRecovering<v1::CreateStreamResponse>(connection_, request));
  return PrivateAccess::Adopt<Stream>(connection_, Reference::Kind::kStream, response.stream(),
                                      response.device());
}

absl::StatusOr<Event> Client::RecordEvent() const { return RecordIn(connection_, nullptr); }

absl::Status Client::WaitEvent(const Event& event) const {
  return WaitIn(*connection_, nullptr, event);
}

absl::Status Client::Synchronize() const { return Drain(*connection_, nullptr); }

Event Client::BorrowEvent(std::string_view id) const {
  Event event = AdoptEvent(connection_, std::string(id));
  PrivateAccess::ReferenceOf(event)->Disown();
  return event;
}

}  // namespace gpumemd
