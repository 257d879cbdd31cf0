#include "client/cpp/objects/reference.h"

#include <google/protobuf/empty.pb.h>

#include "common/wire/messages.h"

namespace gpumemd::internal {
namespace {

// Makes `operation` the one that gives an object back, and returns the request inside it.
const google::protobuf::Message& SetRelease(v1::Operation& operation, Reference::Kind kind,
                                            const std::string& id) {
  switch (kind) {
    case Reference::Kind::kStream:
      operation.mutable_destroy_stream()->set_stream(id);
      return operation.destroy_stream();
    case Reference::Kind::kEvent:
      operation.mutable_drop_event()->set_event(id);
      return operation.drop_event();
    case Reference::Kind::kPlan:
      operation.mutable_destroy_copy_plan()->set_plan(id);
      return operation.destroy_copy_plan();
    case Reference::Kind::kClaim:
      operation.mutable_drop_claim()->set_claim(id);
      return operation.drop_claim();
    case Reference::Kind::kHandle:
      break;
  }
  operation.mutable_release()->set_handle(id);
  return operation.release();
}

}  // namespace

Reference::~Reference() {
  if (!owned_) return;
  v1::Operation release;
  SetRelease(release, kind_, id());
  connection_->releases().Add(std::move(release), *lease_);
}

absl::Status Reference::Release() {
  if (!owned_ || (!connection_->session().inherited() && !current())) return absl::OkStatus();
  v1::Operation release;
  absl::Status status =
      connection_->Call<google::protobuf::Empty>(SetRelease(release, kind_, id())).status();
  const Reason reason = ReasonOf(status);
  // A lease on a Unix socket ends with the connection.
  const bool lease_gone = MeansLeaseGone(reason) || reason == Reason::kShuttingDown ||
                          (reason == Reason::kUnreachable && connection_->address().is_unix());
  if (!status.ok() && !lease_gone) return status;
  Disown();
  return absl::OkStatus();
}

const std::string& Reference::id() const {
  const std::lock_guard lock(mutex_);
  return ids_.front();
}

std::string Reference::device() const {
  const std::lock_guard lock(mutex_);
  return device_;
}

bool Reference::pinned() const {
  const std::lock_guard lock(mutex_);
  return pinned_;
}

void Reference::Update(const BufferInfo& info) {
  const std::lock_guard lock(mutex_);
  device_ = info.device;
  pinned_ = info.pinned;
}

bool Reference::current() const {
  const std::lock_guard lock(mutex_);
  return lease_ == &connection_->lease();
}

void Reference::SwapHandles(Reference& other) {
  const std::scoped_lock lock(mutex_, other.mutex_);
  std::swap(lease_, other.lease_);
  const std::string& old = ids_.front();
  ids_.push_front(std::exchange(other.ids_.front(), old));
  device_ = other.device_;
  pinned_ = other.pinned_;
  loss_ = absl::OkStatus();
}

void Reference::MarkLost(absl::Status cause) {
  const std::lock_guard lock(mutex_);
  loss_ = std::move(cause);
}

absl::Status Reference::CheckUsable() const {
  RETURN_IF_ERROR(connection_->CheckUsable());
  const std::lock_guard lock(mutex_);
  return loss_;
}

CopyPlan AdoptPlan(std::shared_ptr<Connection> connection,
                   const v1::CreateCopyPlanResponse& message) {
  return PrivateAccess::Adopt<CopyPlan>(std::move(connection), Reference::Kind::kPlan,
                                        message.plan(), wire::FromProto(message));
}

Buffer AdoptBuffer(std::shared_ptr<Connection> connection, const v1::Buffer& message) {
  return PrivateAccess::Make<Buffer>(std::make_shared<Reference>(
      std::move(connection), Reference::Kind::kHandle, wire::FromProto(message)));
}

Event AdoptEvent(std::shared_ptr<Connection> connection, std::string id) {
  return PrivateAccess::Adopt<Event>(std::move(connection), Reference::Kind::kEvent, std::move(id));
}

}  // namespace gpumemd::internal
