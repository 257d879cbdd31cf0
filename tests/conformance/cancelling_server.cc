#include "tests/conformance/cancelling_server.h"

#include <grpcpp/generic/async_generic_service.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <stdexcept>
#include <thread>

namespace gpumemd {

struct CancellingServer::Parts {
  // One call at a time, until the server shuts down.
  void Serve() {
    while (true) {
      grpc::GenericServerContext context;
      grpc::GenericServerAsyncReaderWriter call(&context);
      service.RequestCall(&context, &call, queue.get(), queue.get(), this);
      if (!Await()) return;
      call.Finish(grpc::Status::CANCELLED, this);
      Await();
    }
  }

  bool Await() const {
    void* tag = nullptr;
    bool succeeded = false;
    return queue->Next(&tag, &succeeded) && succeeded;
  }

  grpc::AsyncGenericService service;
  std::unique_ptr<grpc::ServerCompletionQueue> queue;
  std::unique_ptr<grpc::Server> server;
  std::jthread thread;
};

CancellingServer::CancellingServer(const std::string& address) : parts_(std::make_unique<Parts>()) {
  grpc::ServerBuilder builder;
  builder.AddListeningPort(address, grpc::InsecureServerCredentials());
  builder.RegisterAsyncGenericService(&parts_->service);
  parts_->queue = builder.AddCompletionQueue();
  parts_->server = builder.BuildAndStart();
  if (!parts_->server) throw std::runtime_error("cannot listen on " + address);
  parts_->thread = std::jthread([this] { parts_->Serve(); });
}

CancellingServer::~CancellingServer() {
  parts_->server->Shutdown(std::chrono::system_clock::now());
  parts_->thread.join();
  parts_->queue->Shutdown();
  parts_->Await();
}

}  // namespace gpumemd
