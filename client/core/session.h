#pragma once

#include <sys/types.h>

#include <atomic>
#include <chrono>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "client/core/credentials.h"
#include "client/core/descriptor_client.h"
#include "client/core/ring_pool.h"
#include "client/core/sequence_numbers.h"
#include "common/base/executor.h"

namespace gpumemd::core {

// Stands for longer timeouts, which would overflow the clock.
inline constexpr std::chrono::milliseconds kForever = std::chrono::days(3650);

// ClientOptions documents these.
struct SessionOptions {
  CredentialOptions credentials;
  std::chrono::milliseconds timeout;
  bool shared_memory = true;
};

// The state that a client's gRPC calls, rings and mappings share: the address, the credentials, the
// lease and the sequence numbers. Thread-safe. A forked child may call only inherited, CheckUsable
// and DropInheritedSockets, and never destroys it.
class Session {
 public:
  // Connects to nothing yet. An empty address means the default one.
  static StatusOr<std::shared_ptr<Session>> Create(std::string_view address,
                                                   const SessionOptions& options);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { Close(); }

  const Address& address() const { return address_; }
  // None if gRPC is to be plain.
  const std::optional<TlsSettings>& tls() const { return tls_; }
  std::chrono::milliseconds timeout() const { return timeout_; }
  // The value for the metadata `authorization`; empty if there is no token.
  std::string Authorization();
  SequenceNumbers& sequence() { return sequence_; }

  // Switches to a new lease, and closes the rings of the previous one. Mappings stay valid.
  void SetLease(std::string token, bool may_map);
  // Closes the rings, and makes CheckUsable fail from now on. Mappings stay valid.
  void Close();
  // Whether this is a forked child's copy.
  bool inherited() const { return forks_ != CloseOnForkFd::Forks(); }
  // An error if the session is closed, or belongs to the parent of this process.
  Status CheckUsable() const;

  // Connects to the Unix socket once, to report what is wrong with it and to learn the daemon's
  // name for it. This is for clients whose gRPC library makes its own sockets.
  Status Probe();
  // In a forked child, closes every connection to the daemon that Probe has reached. They would
  // keep the lease alive after the parent's death.
  void DropInheritedSockets() const;

  // The rest is for mappings, local calls and transfers.

  // The connection to the descriptor socket, opened on first use. Fails, saying why, unless
  // descriptors can be passed.
  StatusOr<std::shared_ptr<DescriptorClient>> Descriptors();
  // Why no transfer can pass through staging, if that is known without asking.
  std::optional<std::string> WhyNoStaging() const;
  bool may_use_rings() const { return shared_memory_ && address_.is_unix(); }
  // The lines that name the lease in a request on the descriptor socket.
  std::string LeaseMetadata();
  RingPool& rings() { return rings_; }
  Executor& executor() { return executor_; }

 private:
  Session(Address address, std::optional<TlsSettings> tls, std::unique_ptr<BearerToken> token,
          const SessionOptions& options);

  const pid_t process_;
  const std::uint64_t forks_ = CloseOnForkFd::Forks();
  const Address address_;
  const std::optional<TlsSettings> tls_;
  const std::unique_ptr<BearerToken> token_;  // May be null.
  const std::chrono::milliseconds timeout_;
  const bool shared_memory_;
  SequenceNumbers sequence_;
  std::atomic<bool> may_map_ = false;
  std::atomic<bool> closed_ = false;

  std::mutex mutex_;  // Guards what follows.
  std::string lease_;
  std::shared_ptr<DescriptorClient> descriptors_;
  // The daemon's own name for its socket, which differs from ours in a container. Set once.
  std::string peer_name_;

  RingPool rings_{*this};
  Executor executor_{Executor::Idling::kSpinFirst};
};

}  // namespace gpumemd::core
