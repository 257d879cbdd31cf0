#include "client/cpp/reference.h"

#include "common/wire/messages.h"

namespace gpumemd::internal {

Reference::~Reference() {
  v1::Operation release;
  switch (kind_.load()) {
    case Kind::kHandle:
      release.mutable_release()->set_handle(id());
      break;
    case Kind::kStream:
      release.mutable_destroy_stream()->set_stream(id());
      break;
    case Kind::kEvent:
      release.mutable_drop_event()->set_event(id());
      break;
    case Kind::kPlan:
      release.mutable_destroy_copy_plan()->set_plan(id());
      break;
    case Kind::kClaim:
      release.mutable_drop_claim()->set_claim(id());
      break;
    case Kind::kBorrowed:
      return;
  }
  connection_->Drop(std::move(release), *lease_);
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

void Reference::TradeHandles(Reference& other) {
  const std::scoped_lock lock(mutex_, other.mutex_);
  std::swap(lease_, other.lease_);
  const std::string& old = ids_.front();
  ids_.push_front(std::exchange(other.ids_.front(), old));
  device_ = other.device_;
  pinned_ = other.pinned_;
  loss_ = absl::OkStatus();
}

void Reference::Lose(absl::Status cause) {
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
  return Access::Make<CopyPlan>(
      std::make_shared<Reference>(std::move(connection), Reference::Kind::kPlan,
                                  BufferInfo{message.plan()}),
      wire::FromProto(message));
}

Buffer AdoptBuffer(std::shared_ptr<Connection> connection, const v1::Buffer& message) {
  return Access::Make<Buffer>(std::make_shared<Reference>(
      std::move(connection), Reference::Kind::kHandle, wire::FromProto(message)));
}

Event AdoptEvent(std::shared_ptr<Connection> connection, std::string id, Reference::Kind kind) {
  return Access::Make<Event>(
      std::make_shared<Reference>(std::move(connection), kind, BufferInfo{std::move(id)}));
}

}  // namespace gpumemd::internal
