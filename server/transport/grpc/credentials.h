// How gRPC treats the connections of each kind of listener.

#pragma once

#include <memory>

#include "server/auth/certificates.h"
#include "server/auth/latest.h"

namespace grpc {
class ServerCredentials;
}

namespace gpumemd::server {

// Each handshake uses the latest of `certificates`, which must be set and must outlive the server.
std::shared_ptr<grpc::ServerCredentials> MakeTlsCredentials(
    const TlsOptions& options, const Latest<Certificates>& certificates);

// No encryption, and no call but the health service's Check reaches a handler.
std::shared_ptr<grpc::ServerCredentials> MakeHealthOnlyCredentials();

}  // namespace gpumemd::server
