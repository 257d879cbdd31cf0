#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace gpumemd::server {

// All that the dispatcher asks of a transport, for one call.
class CallContext {
 public:
  CallContext() = default;
  CallContext(const CallContext&) = delete;
  CallContext& operator=(const CallContext&) = delete;
  virtual ~CallContext() = default;

  // The keys are those of common/base/metadata.h.
  virtual std::optional<std::string_view> Metadata(std::string_view key) const = 0;
  // The names in the client's certificate, if TLS has verified one.
  virtual std::vector<std::string> CertificateNames() const { return {}; }
  // "unix", or such as "10.0.0.7:41234".
  virtual std::string Peer() const = 0;

  // Whether the client has given the call up, or has gone.
  virtual bool IsCancelled() const = 0;
  // Ends a blocked read or write of the call's stream, if it has one. Called from any thread.
  virtual void Cancel() {}
};

}  // namespace gpumemd::server
