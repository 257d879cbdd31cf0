#include "server/keeper/rendezvous.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <filesystem>
#include <fstream>
#include <random>

#include "common/base/address.h"
#include "common/status.h"

namespace gpumemd::keeper {
namespace {

constexpr const char* kOwnNamespace = "/proc/self/ns/mnt";

// Empty if it cannot be examined.
std::string FileIdentity(int descriptor, const std::string& path = "") {
  struct stat info{};
  if (::fstatat(descriptor, path.c_str(), &info, AT_EMPTY_PATH) != 0) return {};
  return fmt::format("{}:{}", info.st_dev, info.st_ino);
}

bool IsOwnNamespace(const std::string& identity) {
  return !identity.empty() && identity == FileIdentity(AT_FDCWD, kOwnNamespace);
}

// FNV-1a, as std::hash may differ in the release that comes after a crash.
std::uint64_t StableHash(std::string_view bytes) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

// Makes a socket, and calls `bind` or `connect` with it and the abstract `name`.
absl::StatusOr<UniqueFd> OpenAbstract(const std::string& name, decltype(::connect) attach) {
  ASSIGN_OR_RETURN(const sockaddr_un address, UnixSocketAddress('\0' + name));
  UniqueFd socket(::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (attach(socket.get(), reinterpret_cast<const sockaddr*>(&address),
             offsetof(sockaddr_un, sun_path) + 1 + name.size()) != 0) {
    return SystemError("cannot use the socket @" + name);
  }
  return socket;
}

}  // namespace

absl::StatusOr<Rendezvous> Rendezvous::Of(int listener) {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  int listening = 0;
  socklen_t flag_size = sizeof listening;
  if (::getsockname(listener, reinterpret_cast<sockaddr*>(&address), &size) != 0 ||
      ::getsockopt(listener, SOL_SOCKET, SO_ACCEPTCONN, &listening, &flag_size) != 0 ||
      listening == 0) {
    return Error(Reason::kPermissionDenied, "the daemon did not show a listening socket");
  }

  Rendezvous rendezvous;
  std::string identity(reinterpret_cast<const char*>(&address), size);
  if (address.ss_family == AF_UNIX) {
    const std::filesystem::path path = reinterpret_cast<const sockaddr_un&>(address).sun_path;
    std::error_code ignored;  // It then cannot be opened.
    rendezvous.folder_path_ = std::filesystem::canonical(path.parent_path(), ignored);
    rendezvous.folder_ = UniqueFd(::open(rendezvous.folder_path_.c_str(), O_PATH | O_CLOEXEC));
    if (!rendezvous.folder_) return SystemError("cannot open the folder of the daemon's socket");
    identity = FileIdentity(rendezvous.folder_.get()) + "/" + path.filename().string();
  }
  rendezvous.prefix_ = fmt::format("gpumemd-keeper/{:016x}/", StableHash(identity));
  return rendezvous;
}

absl::StatusOr<UniqueFd> Rendezvous::Listen() const {
  std::random_device random;
  const std::string name = fmt::format("{}{:08x}{:08x}", prefix_, random(), random());
  ASSIGN_OR_RETURN(UniqueFd socket, OpenAbstract(name, ::bind));
  if (::listen(socket.get(), SOMAXCONN) != 0) return SystemError("cannot listen on @" + name);
  return socket;
}

absl::Status Rendezvous::ExpectDaemon(const Packet& hello) const {
  if (hello.descriptors.size() == 2 && IsOwnNamespace(FileIdentity(hello.descriptors[1].get()))) {
    ASSIGN_OR_RETURN(const Rendezvous shown, Of(hello.descriptors[0].get()));
    if (shown.prefix_ == prefix_) return absl::OkStatus();
  }
  return Error(Reason::kPermissionDenied, "this keeper serves only the daemon on its own socket");
}

bool Rendezvous::FolderIsGone() const {
  return folder_ && FileIdentity(AT_FDCWD, folder_path_) != FileIdentity(folder_.get());
}

absl::StatusOr<std::vector<UniqueFd>> Rendezvous::Credentials(int listener) {
  std::vector<UniqueFd> descriptors;
  if (!descriptors.emplace_back(DuplicateFd(listener)) ||
      !descriptors.emplace_back(::open(kOwnNamespace, O_RDONLY | O_CLOEXEC))) {
    return SystemError("cannot prove to the keeper who the daemon is");
  }
  return descriptors;
}

absl::StatusOr<UniqueFd> Rendezvous::Connect() const {
  std::ifstream sockets("/proc/self/net/unix");
  for (std::string line; std::getline(sockets, line);) {
    const std::size_t at = line.find(" @" + prefix_);
    if (at == std::string::npos) continue;
    absl::StatusOr<UniqueFd> socket = OpenAbstract(line.substr(at + 2), ::connect);
    // Any other is another sandbox's, or an impostor's.
    if (socket.ok() && ExpectOwnUser(socket->get(), "the keeper").ok() &&
        IsOwnNamespace(
            FileIdentity(AT_FDCWD, fmt::format("/proc/{}/ns/mnt", PeerProcess(socket->get()))))) {
      return socket;
    }
  }
  return Error(Reason::kUnreachable, "no keeper runs for this socket");
}

}  // namespace gpumemd::keeper
