#include "server/transport/grpc/anonymous_calls.h"

#include <grpc/grpc.h>
#include <grpcpp/server_context.h>

#include <deque>
#include <mutex>
#include <string_view>

namespace gpumemd::server {
namespace {

namespace experimental = grpc::experimental;

class CallQueue {
 public:
  explicit CallQueue(std::size_t limit) : limit_(limit) {}

  void Enter(grpc::ServerContextBase* call) {
    const std::lock_guard lock(mutex_);
    calls_.push_back(call);
    if (calls_.size() <= limit_) return;
    grpc_call_cancel_with_status(calls_.front()->c_call(), GRPC_STATUS_RESOURCE_EXHAUSTED,
                                 "too many health and reflection calls are in progress", nullptr);
    calls_.pop_front();
  }

  void Leave(grpc::ServerContextBase* call) {
    const std::lock_guard lock(mutex_);
    std::erase(calls_, call);
  }

 private:
  const std::size_t limit_;
  std::mutex mutex_;
  std::deque<grpc::ServerContextBase*> calls_;
};

// gRPC destroys it with its call's context, just before it lets go of the call.
class QueueEntry final : public experimental::Interceptor {
 public:
  QueueEntry(std::shared_ptr<CallQueue> queue, grpc::ServerContextBase* call)
      : queue_(std::move(queue)), call_(call) {}
  ~QueueEntry() override { queue_->Leave(call_); }

  void Intercept(experimental::InterceptorBatchMethods* batch) override {
    constexpr auto kBeginning = experimental::InterceptionHookPoints::POST_RECV_INITIAL_METADATA;
    if (batch->QueryInterceptionHookPoint(kBeginning)) queue_->Enter(call_);
    batch->Proceed();
  }

 private:
  const std::shared_ptr<CallQueue> queue_;
  grpc::ServerContextBase* const call_;
};

class QueueEntryFactory final : public experimental::ServerInterceptorFactoryInterface {
 public:
  explicit QueueEntryFactory(std::size_t limit) : queue_(std::make_shared<CallQueue>(limit)) {}

  experimental::Interceptor* CreateServerInterceptor(experimental::ServerRpcInfo* call) override {
    const char* method = call->method();
    if (method == nullptr || !std::string_view(method).starts_with("/grpc.")) return nullptr;
    return new QueueEntry(queue_, call->server_context());
  }

 private:
  const std::shared_ptr<CallQueue> queue_;
};

}  // namespace

std::unique_ptr<experimental::ServerInterceptorFactoryInterface> LimitAnonymousCalls(
    std::size_t limit) {
  return std::make_unique<QueueEntryFactory>(limit);
}

}  // namespace gpumemd::server
