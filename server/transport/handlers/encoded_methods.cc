#include "server/transport/handlers/encoded_methods.h"

#include <algorithm>
#include <array>

#include "server/transport/handlers/handlers.h"

namespace gpumemd::server {
namespace {

template <typename Request, typename Response>
absl::Status ServeEncoded(Caller& caller, std::string_view encoded, std::string& reply) {
  Request request;
  if (!request.ParseFromArray(encoded.data(), static_cast<int>(encoded.size()))) {
    return Error(Reason::kInvalidArgument, "the message is not a {}",
                 Request::descriptor()->name());
  }
  Response response;
  RETURN_IF_ERROR(Handlers(caller).Handle(request, response));
  response.SerializeToString(&reply);
  return absl::OkStatus();
}

#define GPUMEMD_ENTRY(Name, field) \
  EncodedMethod{#Name, ServeEncoded<v1::Name##Request, v1::Name##Response>},
constexpr std::array kEncodedMethods = {GPUMEMD_UNARY_OPERATIONS(GPUMEMD_ENTRY)
                                            GPUMEMD_ENTRY(Batch, batch)};
#undef GPUMEMD_ENTRY

static_assert(kEncodedMethods.size() == ring::kMethods.size() &&
              std::ranges::all_of(kEncodedMethods, ring::Carries, &EncodedMethod::name));

}  // namespace

const EncodedMethod* FindEncodedMethod(std::string_view name) {
  const auto* found = std::ranges::find(kEncodedMethods, name, &EncodedMethod::name);
  return found == kEncodedMethods.end() ? nullptr : found;
}

}  // namespace gpumemd::server
