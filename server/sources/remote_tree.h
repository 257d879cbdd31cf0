// The files and folders of a hub, a bucket or a web server, behind the interface of local ones.

#pragma once

#include <memory>
#include <string>
#include <vector>

#include "common/format/entry.h"
#include "server/sources/http_session.h"
#include "server/sources/url.h"

namespace gpumemd::server {

// Nothing is ever requested that is not beneath one of `roots`.
StatusOr<format::Entry> FindRemote(std::shared_ptr<HttpSession> session, const SourceUrl& url,
                                   std::vector<std::string> roots);

}  // namespace gpumemd::server
