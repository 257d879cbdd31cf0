#include "server/operations/streams.h"

namespace gpumemd::server {

absl::StatusOr<CreatedStream> CreateStream(Caller& caller, std::string_view device) {
  ASSIGN_OR_RETURN(Device* const home, caller.engine().pools().FindDevice(device));
  auto timeline =
      std::make_shared<Timeline>(*home, caller.engine().executor(), caller.lease().budget());
  ASSIGN_OR_RETURN(std::string id, caller.Add(UserStream{home, std::move(timeline)}));
  return CreatedStream{std::move(id), home->info().id};
}

absl::Status Synchronize(Caller& caller, std::string_view stream) {
  if (stream.empty()) return caller.lease().Synchronize(caller.interrupt());
  ASSIGN_OR_RETURN(const UserStream found, caller.FindStream(stream));
  return found.timeline->Synchronize(caller.interrupt());
}

absl::StatusOr<std::string> RecordEvent(Caller& caller, std::string_view stream) {
  ASSIGN_OR_RETURN(const UserStream found, caller.FindStream(stream));
  ASSIGN_OR_RETURN(Fence event, found.timeline->Mark());
  return caller.Add(std::move(event));
}

absl::Status WaitEvent(Caller& caller, std::string_view event, std::string_view stream) {
  ASSIGN_OR_RETURN(Fence awaited, caller.FindInTenant<Fence>(event));
  ASSIGN_OR_RETURN(const UserStream waiter, caller.FindStream(stream));
  return waiter.timeline->Mark(std::move(awaited)).status();
}

absl::StatusOr<bool> QueryEvent(Caller& caller, std::string_view event, bool wait) {
  ASSIGN_OR_RETURN(const Fence found, caller.FindInTenant<Fence>(event));
  if (!wait && !found->Poll()) return false;
  RETURN_IF_ERROR(Await(found, caller.interrupt()));
  return true;
}

absl::Status AwaitEarlierWork(Caller& caller, const View& view, std::string_view stream) {
  ASSIGN_OR_RETURN(const UserStream earlier, caller.FindStream(stream));
  RETURN_IF_ERROR(earlier.timeline->Wait(caller.interrupt()));
  return Await(view.storage()->zeroed(), caller.interrupt());
}

}  // namespace gpumemd::server
