// The Unix sockets, and mapping through them.

#include <grp.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <filesystem>

#include "client/cli/doctor/checks.h"
#include "common/base/descriptor_socket.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

std::string GroupName(gid_t id) {
  const group* found = ::getgrgid(id);
  return found != nullptr ? found->gr_name : std::to_string(id);
}

std::string Ownership(const struct stat& info) {
  return fmt::format("user {}, group {}, mode {:03o}", info.st_uid, GroupName(info.st_gid),
                     info.st_mode & ACCESSPERMS);
}

// The folder nearest to `path` that this user can see but not enter.
std::string ClosedFolder(std::filesystem::path path) {
  while (path.has_relative_path() && ::access(path.c_str(), F_OK) != 0) path = path.parent_path();
  return path;
}

Finding Diagnose(const std::string& path, const absl::Status& refusal) {
  struct stat info{};
  const int error = ::stat(path.c_str(), &info) == 0 ? 0 : errno;
  const std::string message = MessageOf(refusal);
  if (error == EACCES) {
    return Finding::Problem("permissions", message,
                            fmt::format("Let this user enter the folder {} (chmod +x), or move the "
                                        "socket with the daemon's --listen.",
                                        ClosedFolder(path)));
  }
  if (error != 0 || !S_ISSOCK(info.st_mode)) {
    return Finding::Problem("socket", message,
                            "Start gpumemd, or set GPUMEMD_ADDRESS to where it listens. In a "
                            "container, mount the folder that holds the socket.");
  }
  if (::access(path.c_str(), W_OK) != 0) {
    return Finding::Problem(
        "permissions", fmt::format("{} ({})", message, Ownership(info)),
        fmt::format("Start gpumemd with --socket-group and a group that this user is in, and "
                    "--socket-mode 660; or add the user to the group {} and log in again.",
                    GroupName(info.st_gid)));
  }
  return Finding::Problem("socket", message,
                          "Start gpumemd again; it replaces the socket. A container must mount the "
                          "socket's folder, not the socket, to see the new one.");
}

}  // namespace

bool CheckSocket(const std::string& path, Findings& findings) {
  if (const auto socket = ConnectUnix(path, SOCK_STREAM); !socket.ok()) {
    findings.push_back(Diagnose(path, socket.status()));
    return false;
  }
  findings.push_back(Finding::Ok("socket", path + " takes connections"));
  struct stat info{};
  if (::stat(path.c_str(), &info) != 0) return true;
  findings.push_back(
      (info.st_mode & S_IWOTH) == 0
          ? Finding::Ok("permissions", Ownership(info))
          : Finding::Warning("permissions", "every user may connect: " + Ownership(info),
                             "Unless the daemon has --tenants, start it with --socket-mode 660 and "
                             "--socket-group."));
  return true;
}

void CheckMapping(const Client& client, const std::string& socket, Findings& findings) {
  if (!client.info().may_map) {
    findings.push_back(Finding::Warning("mapping", "this tenant may not map memory",
                                        "For zero-copy access, set may_map in the tenants file."));
    return;
  }
  const std::string path = DescriptorSocketPath(socket);
  if (const auto second = ConnectUnix(path, SOCK_SEQPACKET); !second.ok()) {
    findings.push_back(Finding::Problem(
        "mapping", MessageOf(second.status()),
        "Mapping needs this second socket: mount the folder that holds both, or restart gpumemd."));
    return;
  }
  if (client.info().role == Role::kReadOnly) {  // It cannot allocate anything to try.
    findings.push_back(Finding::Ok("mapping", path + " takes connections"));
    return;
  }
  const auto buffer = client.Allocate(1, {client.info().backend == "vulkan" ? "cpu" : ""});
  const absl::Status mapped = buffer.ok() ? buffer->Map().status() : buffer.status();
  if (mapped.ok()) {
    findings.push_back(Finding::Ok("mapping", "mapped memory of " + buffer->device()));
  } else if (ReasonOf(mapped) == Reason::kOutOfMemory) {
    findings.push_back(Finding::Warning("mapping", "not tried: " + MessageOf(mapped),
                                        "`gpumemctl status` shows who holds the memory."));
  } else {
    findings.push_back(Finding::Problem(
        "mapping", MessageOf(mapped),
        "This process needs the daemon's GPU, and `gpumemctl devices` must list vmm-export for it. "
        "Uploads and downloads work without."));
  }
}

}  // namespace gpumemd::cli
