// The baseline for single calls: an empty unary call to a bare gRPC server.
//
//   empty_call SETTINGS            prints its address, and serves until standard input ends
//   empty_call SETTINGS ADDRESS    prints the median and 99th percentile in microseconds, as JSON
//
// SETTINGS is "stock", or "tuned" for gpumemd's own settings of gRPC and Abseil.

#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <iostream>
#include <vector>

#include "common/wire/transport.h"
#include "gpumemd/v1/service.grpc.pb.h"

namespace {

namespace v1 = gpumemd::v1;

class EmptyService final : public v1::DaemonService::Service {
  grpc::Status CloseLease(grpc::ServerContext*, const v1::CloseLeaseRequest*,
                          v1::CloseLeaseResponse*) override {
    return grpc::Status::OK;
  }
};

using Settings = std::vector<std::pair<std::string, int>>;

int Serve(const Settings& settings) {
  EmptyService service;
  int port = 0;
  grpc::ServerBuilder builder;
  for (const auto& [name, value] : settings) builder.AddChannelArgument(name, value);
  const auto server =
      builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
          .RegisterService(&service)
          .BuildAndStart();
  std::cout << "127.0.0.1:" << port << '\n' << std::flush;
  std::cin.get();
  return EXIT_SUCCESS;
}

int Call(const Settings& settings, const std::string& address) {
  constexpr std::size_t kCount = 8000;
  grpc::ChannelArguments arguments;
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  for (const auto& [name, value] : settings) arguments.SetInt(name, value);
  const auto stub = v1::DaemonService::NewStub(
      grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), arguments));
  std::vector<double> micros(kCount);
  for (double& sample : micros) {
    const auto start = std::chrono::steady_clock::now();
    grpc::ClientContext context;
    v1::CloseLeaseResponse response;
    if (!stub->CloseLease(&context, {}, &response).ok()) return EXIT_FAILURE;
    sample =
        std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count();
  }
  std::ranges::sort(micros);
  std::cout << R"({"median": )" << micros[kCount / 2] << R"(, "p99": )" << micros[kCount * 99 / 100]
            << "}\n";
  return EXIT_SUCCESS;
}

}  // namespace

int main(int argc, char** argv) {
  Settings settings;
  if (argc > 1 && std::string_view(argv[1]) == "tuned") {
    gpumemd::wire::PrepareProcess();
    settings = gpumemd::wire::TransportArguments();
    settings.emplace_back(GRPC_ARG_ENABLE_RETRIES, 0);
  }
  return argc > 2 ? Call(settings, argv[2]) : Serve(settings);
}
