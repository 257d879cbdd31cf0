// A URL means the same once it has been shown and stored.

#include "server/sources/url.h"

#include "tests/fuzz/fuzz.h"

namespace gpumemd::server {
namespace {

void Fuzz(std::string_view input) {
  const auto url = SourceUrl::Parse(input);
  if (!url.ok() || url->scheme == SourceUrl::Scheme::kHub)
    return;  // That is stored as it was given.
  const SourceUrl again = SourceUrl::Parse(url->ToString()).value();
  Require(again.path == url->path && again.query.empty());
  Require(again.ExpectBeneath({url->ToString()}).ok());
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
