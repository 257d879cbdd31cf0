// Tokens, roles, TLS, and what a client says when they are wrong.

#include "tests/conformance/certificates.h"
#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using namespace std::chrono_literals;

class TokenTest : public ConformanceTest {
 protected:
  TestDaemonOptions daemon_options() const override {
    const std::string tenants = fmt::format(
        R"({{"tenants": [
          {{"name": "ops", "role": "admin", "credentials": [{{"token_sha256": "{}"}}]}},
          {{"name": "team", "credentials": [{{"token_sha256": "{}"}},
                                            {{"token_sha256": "{}", "role": "read-only"}}{}]}},
          {{"name": "guest", "may_map": false, "credentials": [{{"token_sha256": "{}"}}]}}]}})",
        Sha256("admin-secret"), Sha256("writer-secret"), Sha256("reader-secret"),
        more_credentials(), Sha256("guest-secret"));
    return {.tenants = tenants, .token = "admin-secret"};
  }
  virtual std::string more_credentials() const { return {}; }

  absl::Status TryTcp(const ClientOptions& options) const {
    absl::Status status = Client::Connect(daemon().tcp_address(), options).status();
    EXPECT_EQ(MessageOf(status).find("secret"), std::string::npos) << status;
    return status;
  }

  const ScratchFolder files_;
};

TEST_F(TokenTest, EachConnectionCarriesIt) {
  const ByteVector data = RandomBytes(8 * kMiB);
  for (const Client& writer :
       {Connect({.token = "writer-secret"}), ConnectTcp({.token = "writer-secret"})}) {
    EXPECT_EQ(writer.info().tenant, "team");
    EXPECT_TRUE(Holds(Must(writer.Upload(data)), data));
  }
  EXPECT_TRUE(Must(Client::CheckHealth(daemon().tcp_address())));
}

TEST_F(TokenTest, WhatIsWrongWithOneIsNamedButNeverShown) {
  EXPECT_FAILS(kUnauthenticated, "token", TryTcp({}));
  EXPECT_FAILS(kUnauthenticated, "token", TryTcp({.token = "wrong-secret"}));
  EXPECT_FAILS(kInvalidArgument, "one word", TryTcp({.token = "two\nsecret lines"}));
  EXPECT_FAILS(kInvalidArgument, "is empty", TryTcp({.token_file = files_.Write("empty", "\n")}));
  EXPECT_FAILS(kInvalidArgument, "No such file", TryTcp({.token_file = files_.PathOf("absent")}));
  EXPECT_FAILS(kInvalidArgument, "choose one", TryTcp({.token = "a-secret", .token_file = "a"}));
}

TEST_F(TokenTest, ItTravelsUnencryptedOnlyOverLoopbackUnlessAllowed) {
  // This daemon, by a name that the library does not know for loopback.
  const std::string port = daemon().tcp_address().substr(daemon().tcp_address().rfind(':'));
  const std::string address = "[::ffff:127.0.0.1]" + port;
  EXPECT_FAILS(kInvalidArgument, "unencrypted",
               Client::Connect(address, {.token = "guest-secret"}));
  EXPECT_OK(Client::Connect(address, {.token = "guest-secret", .plaintext_token = true}));
}

TEST_F(TokenTest, TheEnvironmentFillsInForOptions) {
  const auto token = SetVariable("GPUMEMD_TOKEN", "guest-secret");
  const auto tls = SetVariable("GPUMEMD_TLS", "perhaps");
  EXPECT_EQ(Connect().info().tenant, "guest");
  EXPECT_EQ(Connect({.token_file = files_.Write("token", "writer-secret")}).info().tenant, "team");
  EXPECT_FAILS(kInvalidArgument, "GPUMEMD_TLS", TryTcp({}));
  EXPECT_OK(TryTcp({.tls = false}));
}

TEST_F(TokenTest, ItsFileIsReadAgainWhenItChanges) {
  const std::string file = files_.Write("token", "writer-secret\n");
  std::filesystem::last_write_time(file, std::filesystem::file_time_type::clock::now() - 1h);
  const Client rotating = ConnectTcp({.token_file = file});
  std::optional buffer = Must(rotating.Allocate(8));
  files_.Write("token", "reader-secret\n");
  EXPECT_FAILS(kPermissionDenied, "read-only", rotating.Allocate(8));
  files_.Write("token", "former-secret\n");
  EXPECT_FAILS(kUnauthenticated, "", rotating.Allocate(8));
  buffer.reset();  // Its release must wait for a token that works.
  files_.Write("token", "writer-secret\n");
  EXPECT_OK(rotating.Allocate(8));
  EXPECT_EQ(usage().used_bytes, 0);
  std::filesystem::remove(file);
  EXPECT_OK(rotating.Allocate(8));
}

TEST_F(TokenTest, ReadOnlyCredentialsDownloadInEveryWay) {
  const ByteVector data = RandomBytes(20 * kMiB);
  const Client writer = Connect({.token = "writer-secret"});
  ASSERT_OK(writer.Publish("x", {{"data", Tensor::Bytes(Must(writer.Upload(data)))}}));
  for (const Client& reader :
       {Connect({.token = "reader-secret"}), ConnectTcp({.token = "reader-secret"})}) {
    const Bundle bundle = Must(reader.OpenOrBuild("x", [] { return Tensors(); }));
    const Tensor tensor = Must(bundle.Find("data"));
    EXPECT_TRUE(SameBytes(Must(tensor.Download()), data));
    EXPECT_TRUE(SameBytes(Must(Must(tensor.Slice(0, {2, {}, -2})).Download()),
                          ByteVector{data[2], data[0]}));
    EXPECT_FAILS(kPermissionDenied, "read-only", tensor.Clone());
    EXPECT_FAILS(kPermissionDenied, "read-only", reader.Unpublish("x"));
  }
  EXPECT_OK(writer.Unpublish("x"));
}

TEST_F(TokenTest, CredentialsThatMayNotMapStillTransfer) {
  const ByteVector data = RandomBytes(20 * kMiB);
  const Client guest = Connect({.token = "guest-secret"});
  const Buffer buffer = Must(guest.Upload(data));
  EXPECT_TRUE(Holds(buffer, data));
  EXPECT_TRUE(UsesGrpc(guest, with_ring() ? "may not map" : "is off"));
  EXPECT_FAILS(kPermissionDenied, "map", buffer.Map());
}

TEST_F(TokenTest, AnAdminSeesAndEndsAnyLease) {
  const Client guest = Connect({.label = "hog", .token = "guest-secret"});
  const Buffer buffer = Must(guest.Allocate(100));
  ASSERT_EQ(Must(guest.ListLeases()).size(), 1);
  const LeaseInfo hog = Must(client().ListLeases()).at(1);
  EXPECT_EQ(hog.label, "hog");
  EXPECT_EQ(hog.held_bytes.at(buffer.device()), 100);
  EXPECT_FAILS(kPermissionDenied, "", guest.EndLease(hog.id));
  ASSERT_OK(client().EndLease(hog.id));
  EXPECT_FAILS(kLeaseEnded, "", buffer.Memset(1));
  EXPECT_FAILS(kLeaseEnded, "", client().EndLease(hog.id));
}

TEST_F(TokenTest, TlsAgainstAPlainPortIsNamed) {
  const Authority authority;
  EXPECT_FAILS(kUnauthenticated, "does not use TLS", TryTcp({.ca = authority.cert()}));
  EXPECT_OK(Client::Connect(daemon().address(), {.token = "guest-secret", .tls = true}));
}

class TlsTest : public TokenTest {
 protected:
  TestDaemonOptions daemon_options() const override {
    TestDaemonOptions options = TokenTest::daemon_options();
    options.arguments = {"--tls-cert=" + server_.cert, "--tls-key=" + server_.key};
    return options;
  }
  ClientOptions Trusting() const {
    return {.token = "writer-secret", .ca = authority_.cert(), .server_name = "gpu.test"};
  }

  const Authority authority_;
  const Identity server_ = authority_.Issue("gpu.test");
};

TEST_F(TlsTest, CallsTransfersAndHealthUseIt) {
  const ByteVector data = RandomBytes(8 * kMiB);
  EXPECT_TRUE(Holds(Must(ConnectTcp(Trusting()).Upload(data)), data));
  const auto ca = SetVariable("GPUMEMD_CA", authority_.cert());
  const auto name = SetVariable("GPUMEMD_SERVER_NAME", "gpu.test");
  EXPECT_TRUE(Must(Client::CheckHealth(daemon().tcp_address())));
}

TEST_F(TlsTest, AFailedHandshakeNamesItsCause) {
  const Authority other;
  EXPECT_FAILS(kUnauthenticated, "uses TLS, and this client does not", TryTcp({}));
  EXPECT_FAILS(kUnauthenticated, "uses TLS", Client::CheckHealth(daemon().tcp_address()));
  EXPECT_FAILS(kUnauthenticated, "not trusted by the system's", TryTcp({.tls = true}));
  EXPECT_FAILS(kUnauthenticated, "not trusted by " + Quote(other.cert()),
               TryTcp({.ca = other.cert(), .server_name = "gpu.test"}));
  EXPECT_FAILS(kUnauthenticated, "not for \"127.0.0.1\"", TryTcp({.ca = authority_.cert()}));
  EXPECT_FAILS(kUnauthenticated, "not for \"cpu.test\"",
               TryTcp({.ca = authority_.cert(), .server_name = "cpu.test"}));
}

TEST_F(TlsTest, UnfitFilesAreNamed) {
  const Identity own = authority_.Issue("worker");
  EXPECT_FAILS(kInvalidArgument, "No such file", TryTcp({.ca = files_.PathOf("absent")}));
  EXPECT_FAILS(kInvalidArgument, "authority's certificate", TryTcp({.ca = own.key}));
  EXPECT_FAILS(kInvalidArgument, "both cert and key", TryTcp({.cert = own.cert}));
  EXPECT_FAILS(kInvalidArgument, "private key", TryTcp({.cert = own.key, .key = own.cert}));
  EXPECT_FAILS(kInvalidArgument, "does not belong", TryTcp({.cert = own.cert, .key = server_.key}));
  EXPECT_FAILS(kInvalidArgument, "paths", TryTcp({.cert = own.cert, .key = "-----BEGIN secret"}));
  EXPECT_FAILS(kInvalidArgument, "turned off", TryTcp({.tls = false, .ca = authority_.cert()}));
}

class MutualTlsTest : public TlsTest {
 protected:
  TestDaemonOptions daemon_options() const override {
    TestDaemonOptions options = TlsTest::daemon_options();
    options.arguments.push_back("--tls-client-ca=" + authority_.cert());
    return options;
  }
  std::string more_credentials() const override { return R"(, {"certificate": "worker"})"; }

  ClientOptions As(const Identity& identity) const {
    return {.ca = authority_.cert(),
            .cert = identity.cert,
            .key = identity.key,
            .server_name = "gpu.test"};
  }
};

TEST_F(MutualTlsTest, ACertificateNamesTheTenant) {
  const ByteVector data = RandomBytes(8 * kMiB);
  const Client worker = ConnectTcp(As(authority_.Issue("worker")));
  EXPECT_EQ(worker.info().tenant, "team");
  EXPECT_TRUE(Holds(Must(worker.Upload(data)), data));
}

TEST_F(MutualTlsTest, AMissingForeignOrUnknownCertificateIsNamed) {
  const Authority other;
  EXPECT_FAILS(kUnauthenticated, "needs a client certificate", TryTcp(As({})));
  EXPECT_FAILS(kUnauthenticated, "refused the client certificate",
               TryTcp(As(other.Issue("worker"))));
  EXPECT_FAILS(kUnauthenticated, "certificate", TryTcp(As(authority_.Issue("stranger"))));
}

TEST_F(MutualTlsTest, AnExpiredCertificateIsNotRetriedAndARenewedOneIsUsed) {
  ClientOptions options = As(authority_.Issue("worker"));
  options.reconnect_timeout = 1h;
  const Buffer buffer = Must(ConnectTcp(options).Allocate(4 * kMiB));
  // A large transfer makes new connections.
  const ByteVector data = RandomBytes(buffer.size());
  authority_.Issue("worker", -1h);
  EXPECT_FAILS(kUnauthenticated, "refused the client certificate", buffer.Upload(data));
  authority_.Issue("worker");
  ASSERT_OK(buffer.Upload(data));
  EXPECT_TRUE(Holds(buffer, data));
}

}  // namespace
}  // namespace gpumemd
