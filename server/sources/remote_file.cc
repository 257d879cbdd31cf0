#include "server/sources/remote_file.h"

#include <algorithm>

#include "common/status.h"
#include "server/sources/sha.h"

namespace gpumemd::server {
namespace {

// Enough for most shards' headers and most configs.
constexpr std::uint64_t kFirstHeadBytes = 32 * kKiB;
constexpr std::uint64_t kSkipBytes = 256 * kKiB;

}  // namespace

// One response serves all reads, unless it breaks.
class RemoteFile::Reader final : public format::FileReader {
 public:
  // `head` may be null.
  Reader(const RemoteFile& file, Head head, std::uint64_t end)
      : session_(file.context_->session),
        object_(file.object_),
        pinned_(object_.is_pinned()),
        head_(head ? std::move(head) : std::make_shared<std::string>()),
        end_(end) {}

  Status Scatter(std::uint64_t offset, std::span<iovec> parts) override {
    for (const iovec& part : parts) {
      RETURN_IF_ERROR(
          FromAbseil(Fill(offset, {static_cast<std::byte*>(part.iov_base), part.iov_len})));
      offset += part.iov_len;
    }
    return OkStatus();
  }

 private:
  absl::Status Fill(std::uint64_t offset, MutableBytes out) {
    while (!out.empty()) {
      const absl::StatusOr<std::size_t> size = ReadSome(offset, out);
      if (size.ok()) {
        offset += *size;
        out = out.subspan(*size);
        continue;
      }
      body_ = {};
      if (!pinned_ && delivered_ && ReasonOf(size.status()) == Reason::kUnreachable) {
        return Error(Reason::kSourceFailed, "{}, and without an ETag it is not safe to resume",
                     MessageOf(size.status()));
      }
      RETURN_IF_ERROR(backoff_.Pause(size.status(), session_.interrupt()));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::size_t> ReadSome(std::uint64_t offset, MutableBytes out) {
    if (offset < head_->size()) {
      return head_->copy(reinterpret_cast<char*>(out.data()), out.size(), offset);
    }
    if (!body_.response) {
      // What is not pinned must begin with the same head, which was parsed.
      ASSIGN_OR_RETURN(body_, object_.Request({pinned_ ? offset : 0, end_}, backoff_));
    }
    RETURN_IF_ERROR(SkipTo(offset));
    ASSIGN_OR_RETURN(const std::size_t size, Receive(out));
    delivered_ = true;
    // A server that breaks off after every few bytes makes no progress.
    if (fresh_bytes_ += size; fresh_bytes_ >= kFirstHeadBytes) {
      fresh_bytes_ = 0;
      backoff_.NoteProgress();
    }
    return size;
  }

  absl::Status SkipTo(std::uint64_t offset) {
    std::string skipped(std::min(offset - body_.position, kSkipBytes), '\0');
    while (body_.position < offset) {
      const std::uint64_t position = body_.position;
      const auto room =
          std::span(skipped).first(std::min<std::uint64_t>(offset - position, skipped.size()));
      ASSIGN_OR_RETURN(const std::size_t size, Receive(std::as_writable_bytes(room)));
      const std::string_view known =
          std::string_view(*head_).substr(std::min<std::uint64_t>(position, head_->size()), size);
      if (!skipped.starts_with(known)) return format::ChangedWhileRead();
    }
    return absl::OkStatus();
  }

  absl::StatusOr<std::size_t> Receive(MutableBytes out) {
    ASSIGN_OR_RETURN(const std::size_t size, body_.response->Read(out));
    if (size == 0) {
      return Error(Reason::kUnreachable, "{} ends its response at byte {}, before {}",
                   body_.response->origin().host, body_.position, end_);
    }
    session_.Count(size);
    body_.position += size;
    return size;
  }

  HttpSession& session_;
  RemoteObject& object_;
  const bool pinned_;
  const Head head_;
  const std::uint64_t end_;
  Backoff backoff_ = session_.NewBackoff();
  RemoteObject::Body body_;
  bool delivered_ = false;
  std::uint64_t fresh_bytes_ = 0;
};

RemoteFile::RemoteFile(std::shared_ptr<const Context> context, std::string shown,
                       const std::string& path, std::optional<Object> listed)
    : File(std::move(shown)),
      context_(std::move(context)),
      place_(context_->store.PlaceOf(path)),
      object_(context_->session, context_->store, path, std::move(listed)) {}

absl::Status RemoteFile::FetchHead() const {
  const std::lock_guard lock(mutex_);
  Backoff backoff = context_->session.NewBackoff();
  while (!head_ && head_failure_.ok()) {
    auto head = RequestHead(backoff);
    head_failure_ = head.ok() ? SetHead(*std::move(head))
                              : backoff.Pause(head.status(), context_->session.interrupt());
  }
  return head_failure_;
}

absl::StatusOr<std::string> RemoteFile::RequestHead(Backoff& backoff) const {
  const std::uint64_t most = std::min(kFirstHeadBytes, object_.version() ? size() : UINT64_MAX);
  if (most == 0) return "";
  ASSIGN_OR_RETURN(const RemoteObject::Body body, object_.Request({0, most}, backoff));
  // A response without a length is read whole, as nothing else tells the size.
  const bool sized = size() != RemoteObject::kUnknownSize;
  const std::uint64_t wanted = sized ? std::min(most, size()) : format::kMaxHeaderBytes;
  ASSIGN_OR_RETURN(std::string head, body.response->ReadText(wanted));
  context_->session.Count(head.size());
  const std::string& host = body.response->origin().host;
  if (sized && head.empty() && wanted > 0)
    return Error(Reason::kUnreachable, "{} sends none of it", host);
  if (sized) return head;
  if (head.size() == wanted)
    return Error(Reason::kUnsupported, "{} does not say how large it is", host);
  object_.SetSize(head.size());
  return head;
}

absl::Status RemoteFile::SetHead(std::string bytes) const {
  if (const auto verifier = bytes.size() == size() ? NewVerifier() : nullptr) {
    verifier->Update(std::as_bytes(std::span(bytes)));
    RETURN_IF_ERROR(verifier->Finish());
  }
  head_ = std::make_shared<std::string>(std::move(bytes));
  return absl::OkStatus();
}

StatusOr<std::string> RemoteFile::Read(std::uint64_t offset, std::size_t size) const {
  context_->before_first_read();
  RETURN_IF_ERROR(FromAbseil(FetchHead()));
  const std::lock_guard lock(mutex_);
  if (offset + size > head_->size()) {
    // Doubling keeps a parser's many small reads to a few requests.
    const std::uint64_t doubled = std::min<std::uint64_t>(2 * head_->size(), this->size());
    std::string longer(std::max(offset + size, doubled), '\0');
    iovec all{longer.data(), longer.size()};
    RETURN_IF_ERROR(Reader(*this, head_, longer.size()).Scatter(0, {&all, 1}));
    RETURN_IF_ERROR(FromAbseil(SetHead(std::move(longer))));
  }
  return head_->substr(offset, size);
}

format::File::Access RemoteFile::access() const {
  return object_.is_pinned() && !object_.ignores_ranges() ? Access::kRanges : Access::kSequential;
}

std::unique_ptr<format::FileReader> RemoteFile::OpenReader(std::uint64_t end) const {
  const std::lock_guard lock(mutex_);
  return std::make_unique<Reader>(*this, head_, end);
}

std::unique_ptr<format::Verifier> RemoteFile::NewVerifier() const {
  const Object object = version();
  if (!object.sha256.empty()) return NewSha256Verifier(object.sha256);
  return object.git_sha1.empty() ? nullptr : NewGitBlobVerifier(object.git_sha1, object.size);
}

std::string RemoteFile::identity() const {
  const Object object = version();
  return Sha256Hex(
      Format("{}\n{}\n{}{}{}", place_, object.size, object.etag, object.sha256, object.git_sha1));
}

format::Stamps RemoteFile::ExamineStamps() const {
  return object_.is_pinned() ? format::Stamps::kReliable : format::Stamps::kUnreliable;
}

}  // namespace gpumemd::server
