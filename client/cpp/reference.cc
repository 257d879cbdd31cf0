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
    case Kind::kBorrowed:
      return;
  }
  connection_->Drop(std::move(release));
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
