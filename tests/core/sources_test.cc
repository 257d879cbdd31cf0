// What the daemon decides about a URL or an address before it sends anything.

#include <netdb.h>

#include "server/sources/private_address.h"
#include "server/sources/url.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

bool IsPrivateText(const char* text) {
  const addrinfo hints{.ai_flags = AI_NUMERICHOST};
  addrinfo* found = nullptr;
  EXPECT_EQ(::getaddrinfo(text, nullptr, &hints, &found), 0) << text;
  const bool is_private = IsPrivate(*found->ai_addr);
  ::freeaddrinfo(found);
  return is_private;
}

TEST(SourcesTest, PrivateAddressesAreKnownInEverySpelling) {
  for (const char* text :
       {"0.0.0.0", "10.255.255.255", "100.64.0.0", "100.127.255.255", "127.0.0.2", "169.254.0.1",
        "172.16.0.0", "172.31.255.255", "192.168.0.1", "255.255.255.255", "::", "::1", "fd00::1",
        "fe80::1", "::ffff:10.0.0.1", "64:ff9b::7f00:1"}) {
    EXPECT_TRUE(IsPrivateText(text)) << text;
  }
  for (const char* text :
       {"11.0.0.0", "100.63.255.255", "100.128.0.0", "172.15.255.255", "172.32.0.0", "203.0.113.1",
        "2001:db8::1", "::ffff:203.0.113.1", "64:ff9b::cb00:7101"}) {
    EXPECT_FALSE(IsPrivateText(text)) << text;
  }
}

TEST(SourcesTest, ARootHoldsOnlyWholeSegmentsOfItsOwnSchemeAndHost) {
  const std::vector<std::string> roots = {"/srv", "hf://org/m", "s3://b/p/", "https://h/a b",
                                          "gpumemd://h:1"};
  for (const char* text : {"hf://org/m", "hf://org/m@refs/pr/7/unet", "s3://b/p", "s3://b/p/k?",
                           "HTTPS://H:443/a%20b/c?d", "gpumemd://h:1/../x"}) {
    EXPECT_OK(Must(SourceUrl::Parse(text)).ExpectBeneath(roots)) << text;
  }
  for (const char* text : {"hf://org/m2", "hf://org2/m", "s3://b/p2", "s3://b", "s3://org/m",
                           "https://h:8443/a b", "https://h.x/a b", "gpumemd://h:10/x"}) {
    EXPECT_FAILS(kPermissionDenied, "outside the model roots",
                 Must(SourceUrl::Parse(text)).ExpectBeneath(roots));
  }
}

TEST(SourcesTest, AUrlThatCouldLeaveItsRootIsRefusedAndNotShown) {
  for (const char* text :
       {"https://h/a/../secret", "https://h/a/%2E%2e/secret", "https://h/a/..;/secret",
        "https://h/a%2fsecret", "https://h/a%5C..%5Csecret", "https://u:secret@h/a",
        "https://h?secret", "http://h/a?secret", "s3://b/./secret", "hf://org/m@../secret"}) {
    const Status status = SourceUrl::Parse(text).status();
    EXPECT_FAILS(kInvalidArgument, "the URL", status);
    EXPECT_EQ(status.message().find("secret"), std::string::npos) << text;
  }
}

}  // namespace
}  // namespace gpumemd::server
