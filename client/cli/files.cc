#include "client/cli/files.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <cstdlib>
#include <filesystem>
#include <vector>

#include "common/base/environment.h"
#include "common/size.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

namespace fs = std::filesystem;

absl::Status WriteAll(int file, Bytes bytes, const std::string& name) {
  while (!bytes.empty()) {
    const ssize_t written = TEMP_FAILURE_RETRY(::write(file, bytes.data(), bytes.size()));
    if (written < 0) return SystemError("cannot write " + name);
    bytes = bytes.subspan(written);
  }
  return absl::OkStatus();
}

// If it was closed at the start, gRPC has taken its number, for a file that is not inherited.
absl::Status ExpectStandardInput() {
  if (::fcntl(STDIN_FILENO, F_GETFD) == 0) return absl::OkStatus();
  return SystemError("cannot read standard input", EBADF);
}

std::string TemporaryPattern() { return OrEnvironment({}, "TMPDIR", "/tmp") + "/gpumemctl-XXXXXX"; }

absl::Status CopyToEnd(int input, const std::string& input_name, int output,
                       const std::string& output_name, const std::stop_token& stop = {}) {
  std::vector<std::byte> buffer(kMiB);
  while (!stop.stop_requested()) {
    if (pollfd ready{input, POLLIN, 0}; ::poll(&ready, 1, /*timeout=*/100) <= 0) continue;
    const ssize_t size = TEMP_FAILURE_RETRY(::read(input, buffer.data(), buffer.size()));
    if (size < 0) return SystemError("cannot read " + input_name);
    if (size == 0) return absl::OkStatus();
    RETURN_IF_ERROR(WriteAll(output, std::span(buffer).first(size), output_name));
  }
  return Error(Reason::kCancelled, "reading {} was stopped", input_name);
}

absl::StatusOr<UniqueFd> Spool(int input, const std::string& name) {
  std::string path = TemporaryPattern();
  UniqueFd spool(::mkostemp(path.data(), O_CLOEXEC));
  if (!spool) return SystemError("cannot create " + path);
  ::unlink(path.c_str());
  RETURN_IF_ERROR(CopyToEnd(input, name, spool.get(), path));
  return spool;
}

// Null if the file is empty, or not one that can be mapped from its start.
std::shared_ptr<void> MapWhole(int file, std::size_t& size) {
  struct stat info{};
  size = ::fstat(file, &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : 0;
  void* data = size == 0 ? MAP_FAILED : ::mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
  if (data == MAP_FAILED) return nullptr;
  return {data, [size](void* mapped) { ::munmap(mapped, size); }};
}

}  // namespace

absl::StatusOr<InputFile> InputFile::Open(const std::string& path) {
  if (path == "-") RETURN_IF_ERROR(ExpectStandardInput());
  UniqueFd file(path == "-" ? ::dup(STDIN_FILENO) : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file) return SystemError("cannot open " + path);
  InputFile input;
  std::size_t size = 0;
  if (::lseek(file.get(), 0, SEEK_CUR) == 0) input.mapping_ = MapWhole(file.get(), size);
  if (!input.mapping_) {
    ASSIGN_OR_RETURN(file, Spool(file.get(), path));
    input.mapping_ = MapWhole(file.get(), size);
    if (!input.mapping_ && size > 0) return SystemError("cannot map a copy of " + path);
  }
  input.bytes_ = {static_cast<const std::byte*>(input.mapping_.get()), size};
  return input;
}

absl::StatusOr<std::unique_ptr<SavedInput>> SavedInput::Create(const std::stop_token& stop) {
  RETURN_IF_ERROR(ExpectStandardInput());
  std::string folder = TemporaryPattern();
  if (::mkdtemp(folder.data()) == nullptr) return SystemError("cannot create " + folder);
  std::unique_ptr<SavedInput> saved(new SavedInput(folder));
  const UniqueFd file(::open(saved->path().c_str(), O_CREAT | O_WRONLY | O_CLOEXEC, 0600));
  if (!file) return SystemError("cannot create " + saved->path());
  RETURN_IF_ERROR(CopyToEnd(STDIN_FILENO, "standard input", file.get(), saved->path(), stop));
  return saved;
}

SavedInput::~SavedInput() {
  ::unlink(path().c_str());
  ::rmdir(folder_.c_str());
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path) {
  std::unique_ptr<OutputFile> output(new OutputFile(path == "/dev/stdout" ? "-" : path));
  RETURN_IF_ERROR(output->Open());
  return output;
}

absl::Status OutputFile::Open() {
  struct stat existing{};
  const bool exists = ::stat(path_.c_str(), &existing) == 0;
  if (is_standard_output() || (exists && !S_ISREG(existing.st_mode))) {
    file_ = UniqueFd(is_standard_output() ? ::dup(STDOUT_FILENO) : ::open(path_.c_str(), O_WRONLY));
    return file_ ? absl::OkStatus() : SystemError("cannot write " + path_);
  }
  if (exists && ::access(path_.c_str(), W_OK) != 0) return SystemError("cannot write " + path_);

  // A symbolic link stays one: its target is replaced.
  std::error_code error;
  const fs::path target = exists ? fs::canonical(path_, error) : fs::absolute(path_, error);
  if (error) return SystemError("cannot write " + path_, error.value());
  path_ = target;
  temporary_ = target.parent_path() / fmt::format(".gpumemctl-{}", ::getpid());
  // A nameless file leaves nothing behind even if the process is killed.
  file_ = UniqueFd(::open(target.parent_path().c_str(), O_TMPFILE | O_WRONLY, 0666));
  if (!file_) {
    file_ = UniqueFd(::open(temporary_.c_str(), O_CREAT | O_EXCL | O_WRONLY, 0666));
    temporary_exists_ = static_cast<bool>(file_);
  }
  if (!file_) return SystemError("cannot create " + path_);
  if (exists) ::fchmod(file_.get(), existing.st_mode & ACCESSPERMS);
  return absl::OkStatus();
}

OutputFile::~OutputFile() {
  if (temporary_exists_) ::unlink(temporary_.c_str());
}

absl::Status OutputFile::Append(Bytes bytes) { return WriteAll(file_.get(), bytes, path_); }

absl::Status OutputFile::Commit() {
  if (temporary_.empty()) return absl::OkStatus();
  if (::fdatasync(file_.get()) != 0) return SystemError("cannot write " + path_);
  const std::string nameless = fmt::format("/proc/self/fd/{}", file_.get());
  temporary_exists_ = temporary_exists_ || ::linkat(AT_FDCWD, nameless.c_str(), AT_FDCWD,
                                                    temporary_.c_str(), AT_SYMLINK_FOLLOW) == 0;
  if (!temporary_exists_ || ::rename(temporary_.c_str(), path_.c_str()) != 0) {
    return SystemError("cannot create " + path_);
  }
  temporary_exists_ = false;
  return absl::OkStatus();
}

absl::StatusOr<std::unique_ptr<OutputFolder>> OutputFolder::Create(const std::string& path) {
  std::unique_ptr<OutputFolder> output(new OutputFolder(path));
  RETURN_IF_ERROR(output->MakeFolder(path));
  std::error_code error;
  if (fs::is_empty(path, error)) return output;
  return SystemError("cannot write a model to " + path, error ? error.value() : ENOTEMPTY);
}

OutputFolder::~OutputFolder() {
  std::error_code ignored;
  for (; !made_.empty(); made_.pop_back()) fs::remove(made_.back(), ignored);
}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFolder::Add(const std::string& path) {
  fs::path folder = path_;
  for (const fs::path& name : fs::path(path).parent_path()) {
    RETURN_IF_ERROR(MakeFolder(folder /= name));
  }
  return OutputFile::Create(made_.emplace_back(path_ / path));
}

absl::Status OutputFolder::MakeFolder(const fs::path& path) {
  std::error_code error;
  if (fs::create_directory(path, error)) made_.push_back(path);
  return error ? SystemError("cannot create " + path.string(), error.value()) : absl::OkStatus();
}

}  // namespace gpumemd::cli
