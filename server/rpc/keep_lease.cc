#include <atomic>
#include <optional>

#include "server/rpc/streams.h"

namespace gpumemd::server {
namespace {

// Deletes itself when gRPC is done with it.
class LeaseKeeper final : public grpc::ServerWriteReactor<v1::KeepLeaseResponse> {
 public:
  LeaseKeeper(Engine& engine, grpc::CallbackServerContext& context)
      : engine_(engine), context_(context) {
    auto lease = LeaseOf(engine, context);
    if (!lease.ok()) {
      FinishOnce(lease.status());
      return;
    }
    lease_ = *std::move(lease);
    lease_->Attach();
    StartWrite(&attached_);
    on_end_.emplace(lease_->ended(), [this] { FinishOnce(lease_->status()); });
  }

  void OnCancel() override { FinishOnce(Error(Reason::kCancelled, "the client went away")); }

  void OnDone() override {
    on_end_.reset();
    if (lease_ && lease_->Detach()) engine_.leases().EndSoon(lease_, "its client disconnected");
    delete this;
  }

 private:
  void FinishOnce(const absl::Status& status) {
    if (!finished_.exchange(true)) Finish(Conclude(context_, status));
  }

  Engine& engine_;
  grpc::CallbackServerContext& context_;
  const v1::KeepLeaseResponse attached_;
  std::shared_ptr<Lease> lease_;
  std::atomic<bool> finished_ = false;
  std::optional<std::stop_callback<std::function<void()>>> on_end_;
};

}  // namespace

grpc::ServerWriteReactor<v1::KeepLeaseResponse>* ServeKeepLease(
    Engine& engine, grpc::CallbackServerContext& context) {
  return new LeaseKeeper(engine, context);
}

}  // namespace gpumemd::server
