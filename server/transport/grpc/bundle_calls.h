// The calls about bundles.

#pragma once

#include <grpcpp/support/sync_stream.h>

#include "gpumemd/v1/bundle.pb.h"
#include "server/dispatch/call.h"

namespace gpumemd::server {

absl::Status ServePublish(Call& call, grpc::ServerReader<v1::PublishRequest>& reader,
                          v1::PublishResponse& response);
absl::Status ServeOpen(Call& call, const v1::OpenRequest& request,
                       grpc::ServerWriter<v1::OpenResponse>& writer);
absl::Status ServeLoad(Call& call, const v1::LoadRequest& request,
                       grpc::ServerWriter<v1::LoadResponse>& writer);
absl::Status ServeGetDigest(Call& call, const v1::GetDigestRequest& request,
                            v1::GetDigestResponse& response);
absl::Status ServeClaim(Call& call, const v1::ClaimRequest& request, v1::ClaimResponse& response);
absl::Status ServeWaitForVersion(Call& call, const v1::WaitForVersionRequest& request,
                                 v1::WaitForVersionResponse& response);
absl::Status ServeMove(Call& call, const v1::MoveRequest& request, v1::MoveResponse& response);

absl::Status ServeList(const AuthenticatedCall& authenticated, const v1::ListRequest& request,
                       v1::ListResponse& response);
absl::Status ServeDescribeBundle(const AuthenticatedCall& authenticated,
                                 const v1::DescribeBundleRequest& request,
                                 v1::DescribeBundleResponse& response);
absl::Status ServeUnpublish(const AuthenticatedCall& authenticated,
                            const v1::UnpublishRequest& request, v1::UnpublishResponse& response);

}  // namespace gpumemd::server
