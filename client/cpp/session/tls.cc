#include "client/cpp/session/tls.h"

#include <netdb.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <openssl/x509v3.h>
#include <poll.h>
#include <sys/socket.h>

#include <array>
#include <chrono>
#include <memory>

#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "common/base/small_file.h"
#include "common/status.h"

namespace gpumemd::internal {
namespace {

using Clock = std::chrono::steady_clock;
using Context = std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)>;

absl::StatusOr<Context> NewContext() {
  Context context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
  if (!context) return Error(Reason::kSystemError, "OpenSSL cannot be started");
  // Never ask the terminal for a passphrase.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  return context;
}

absl::Status LoadFiles(SSL_CTX* context, const TlsSettings& settings) {
  // gRPC would take what is left in this thread's queue for errors of its own.
  const absl::Cleanup clear_errors = ERR_clear_error;
  const auto lacks = [](const std::string& path, std::string_view what) {
    return Error(Reason::kInvalidArgument, "{} does not hold {} in PEM form", Quote(path), what);
  };
  if (!settings.ca.empty() &&
      SSL_CTX_load_verify_locations(context, settings.ca.c_str(), nullptr) != 1) {
    return lacks(settings.ca, "an authority's certificate");
  }
  if (settings.cert.empty()) return absl::OkStatus();
  if (SSL_CTX_use_PrivateKey_file(context, settings.key.c_str(), SSL_FILETYPE_PEM) != 1) {
    return lacks(settings.key, "an unencrypted private key");
  }
  if (SSL_CTX_use_certificate_chain_file(context, settings.cert.c_str()) != 1) {
    return lacks(settings.cert, "a usable certificate");
  }
  if (SSL_CTX_check_private_key(context) == 1) return absl::OkStatus();
  return Error(Reason::kInvalidArgument, "the key {} does not belong to the certificate {}",
               Quote(settings.key), Quote(settings.cert));
}

bool Await(int socket, short event, Clock::time_point deadline) {
  const auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now());
  pollfd ready{.fd = socket, .events = event};
  return left.count() > 0 &&
         TEMP_FAILURE_RETRY(::poll(&ready, 1, static_cast<int>(left.count()))) == 1;
}

// Empty if nothing accepts in time.
UniqueFd ConnectTcp(const Address& address, Clock::time_point deadline) {
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const std::string port = std::to_string(address.port());
  if (::getaddrinfo(address.host().c_str(), port.c_str(), &hints, &found) != 0) return {};
  const absl::Cleanup free_list = [found] { ::freeaddrinfo(found); };
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    UniqueFd socket(::socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (::connect(socket.get(), entry->ai_addr, entry->ai_addrlen) != 0 && errno != EINPROGRESS) {
      continue;
    }
    int error = 0;
    socklen_t size = sizeof error;
    if (Await(socket.get(), POLLOUT, deadline) &&
        ::getsockopt(socket.get(), SOL_SOCKET, SO_ERROR, &error, &size) == 0 && error == 0) {
      return socket;
    }
  }
  return {};
}

// One TLS connection, and what was seen on it. It moves the bytes itself, as OpenSSL's own writes
// can raise SIGPIPE.
class Probe {
 public:
  Probe(SSL_CTX* context, UniqueFd socket, Clock::time_point deadline)
      : ssl_(SSL_new(context), SSL_free), socket_(std::move(socket)), deadline_(deadline) {
    SSL_set_bio(ssl(), BIO_new(BIO_s_mem()), BIO_new(BIO_s_mem()));
    static constexpr std::array<unsigned char, 3> kHttp2 = {2, 'h', '2'};
    SSL_set_alpn_protos(ssl(), kHttp2.data(), kHttp2.size());
    const auto note_request = [](SSL*, void* probe) {
      static_cast<Probe*>(probe)->asked_for_certificate_ = true;
      return 1;
    };
    SSL_set_cert_cb(ssl(), note_request, this);
  }
  Probe(const Probe&) = delete;
  Probe& operator=(const Probe&) = delete;
  ~Probe() { ERR_clear_error(); }

  void Verify(const std::string& name) {
    SSL_set_verify(ssl(), SSL_VERIFY_PEER, nullptr);
    if (X509_VERIFY_PARAM_set1_ip_asc(SSL_get0_param(ssl()), name.c_str()) == 1) return;
    SSL_set1_host(ssl(), name.c_str());
    SSL_set_tlsext_host_name(ssl(), name.c_str());
  }

  bool Handshake() {
    return Drive([this] { return SSL_connect(ssl()); });
  }
  // An HTTP/2 server speaks first. In TLS 1.3, only that shows that it has accepted the client.
  bool Greeted() {
    char byte = 0;
    return Drive([&] { return SSL_read(ssl(), &byte, 1); });
  }

  long verdict() const { return SSL_get_verify_result(ssl()); }
  bool asked_for_certificate() const { return asked_for_certificate_; }
  bool timed_out() const { return Clock::now() >= deadline_; }
  bool answered() const { return first_byte_.has_value(); }
  bool answered_in_tls() const {
    return first_byte_ == SSL3_RT_HANDSHAKE || first_byte_ == SSL3_RT_ALERT;
  }

 private:
  SSL* ssl() const { return ssl_.get(); }

  bool Drive(absl::FunctionRef<int()> step) {
    while (true) {
      ERR_clear_error();
      const int result = step();
      const bool wants_more = SSL_get_error(ssl(), result) == SSL_ERROR_WANT_READ;
      Send();
      if (result > 0) return true;
      if (!wants_more || !Receive()) return false;
    }
  }

  // A handshake fits a new socket's buffer. If the peer has gone, the next read tells.
  void Send() {
    char* data = nullptr;
    const long size = BIO_get_mem_data(SSL_get_wbio(ssl()), &data);
    if (size > 0) ::send(socket_.get(), data, size, MSG_NOSIGNAL);
    BIO_reset(SSL_get_wbio(ssl()));
  }

  bool Receive() {
    std::array<char, 4096> data{};
    if (!Await(socket_.get(), POLLIN, deadline_)) return false;
    const ssize_t size = ::recv(socket_.get(), data.data(), data.size(), 0);
    if (size <= 0) return false;
    if (!first_byte_) first_byte_ = data[0];
    return BIO_write(SSL_get_rbio(ssl()), data.data(), static_cast<int>(size)) == size;
  }

  const std::unique_ptr<SSL, decltype(&SSL_free)> ssl_;
  const UniqueFd socket_;
  const Clock::time_point deadline_;
  std::optional<char> first_byte_;
  bool asked_for_certificate_ = false;
};

// What went wrong for a client that uses TLS; empty if that is not clear.
std::string Explain(Probe& probe, const TlsSettings& settings) {
  probe.Verify(settings.server_name);
  if (probe.Handshake() && probe.Greeted()) return {};
  if (probe.answered() && !probe.answered_in_tls()) {
    return "does not use TLS, and this client does; unset ca, cert and tls";
  }
  const long verdict = probe.verdict();
  if (verdict == X509_V_ERR_HOSTNAME_MISMATCH || verdict == X509_V_ERR_IP_ADDRESS_MISMATCH) {
    return fmt::format(
        "has a certificate that is not for {}; connect by a name that it has, or set "
        "GPUMEMD_SERVER_NAME to one",
        Quote(settings.server_name));
  }
  if (verdict != X509_V_OK) {
    return fmt::format("has a certificate that is not trusted by {}: {}",
                       settings.ca.empty() ? "the system's authorities (GPUMEMD_CA names others)"
                                           : Quote(settings.ca),
                       X509_verify_cert_error_string(verdict));
  }
  if (!probe.asked_for_certificate() || probe.timed_out()) return {};
  if (settings.cert.empty()) return "needs a client certificate; set GPUMEMD_CERT and GPUMEMD_KEY";
  return fmt::format(
      "refused the client certificate {}: it has expired, or is of another authority",
      Quote(settings.cert));
}

}  // namespace

absl::StatusOr<TlsFiles> ReadTlsFiles(const TlsSettings& settings) {
  TlsFiles files;
  if (!settings.ca.empty()) {
    ASSIGN_OR_RETURN(files.ca, ReadSmallFile("the authorities' file", settings.ca));
  }
  if (!settings.cert.empty()) {
    ASSIGN_OR_RETURN(files.cert, ReadSmallFile("the certificate", settings.cert));
    ASSIGN_OR_RETURN(files.key, ReadSmallFile("the key", settings.key));
  }
  ASSIGN_OR_RETURN(const Context context, NewContext());
  RETURN_IF_ERROR(LoadFiles(context.get(), settings));
  return files;
}

absl::Status DiagnoseTls(const Address& address, const std::optional<TlsSettings>& settings) {
  const auto deadline = Clock::now() + std::chrono::seconds(2);
  UniqueFd socket = ConnectTcp(address, deadline);
  if (!socket) return absl::OkStatus();
  ASSIGN_OR_RETURN(const Context context, NewContext());
  if (settings) {
    if (settings->ca.empty()) SSL_CTX_set_default_verify_paths(context.get());
    RETURN_IF_ERROR(LoadFiles(context.get(), *settings));
  }
  Probe probe(context.get(), std::move(socket), deadline);
  std::string cause;
  if (settings) {
    cause = Explain(probe, *settings);
  } else if (probe.Handshake() || probe.answered_in_tls()) {
    cause = "uses TLS, and this client does not; set GPUMEMD_CA, or GPUMEMD_TLS=1";
  }
  if (cause.empty()) return absl::OkStatus();
  return Error(Reason::kUnauthenticated, "the server at {} {}", address.ToString(), cause);
}

}  // namespace gpumemd::internal
