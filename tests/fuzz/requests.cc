// Requests from three leases of two tenants succeed, fail and leave bytes just as a trivial model
// says. Every byte of the input is a choice.

#include <algorithm>
#include <array>
#include <utility>

#include "common/status.h"
#include "server/operations/buffers.h"
#include "server/operations/bundles.h"
#include "server/operations/copies.h"
#include "server/operations/move.h"
#include "server/operations/publish.h"
#include "server/operations/streams.h"
#include "tests/fuzz/engine.h"

namespace gpumemd::server {
namespace {

constexpr std::array kTenants = {"a", "a", "b"};
constexpr std::array kNames = {"x", "y", "z"};
constexpr std::array kDevices = {"cpu:0", "cpu:1"};

struct Memory {
  std::string bytes;
  bool sealed = false;
};

struct Window {
  std::string Bytes() const { return memory->bytes.substr(offset, size); }
  bool Has(std::uint64_t at, std::uint64_t count) const { return at <= size && count <= size - at; }
  bool Takes(std::uint64_t at, std::uint64_t count) const {
    return writable && !memory->sealed && Has(at, count);
  }
  void Write(std::uint64_t at, const std::string& bytes) const {
    memory->bytes.replace(offset + at, bytes.size(), bytes);
  }

  std::shared_ptr<Memory> memory;
  std::uint64_t offset;
  std::uint64_t size;
  bool writable;
};

struct Handle : Window {
  std::string text;
  std::size_t owner;
  bool live = true;
};

class Run {
 public:
  explicit Run(std::string_view input) : input_(input) {
    for (std::size_t i = 0; i < sessions_.size(); ++i) sessions_[i].emplace(kTenants[i]);
    Allocate();
    constexpr std::array kSteps = {&Run::Allocate, &Run::Retain, &Run::Release,   &Run::Upload,
                                   &Run::Memset,   &Run::Copy,   &Run::Download,  &Run::Publish,
                                   &Run::Open,     &Run::Move,   &Run::Unpublish, &Run::Switch};
    for (int i = 0; i < 100 && !input_.empty(); ++i) (this->*Pick(kSteps))();

    Require(Synchronize(caller(), {}).ok());
    for (const Handle& handle : handles_) {
      who_ = handle.owner;
      if (handle.live) Require(Read(handle) == handle.Bytes());
    }
    for (const auto& [key, bundle] : bundles_) {
      Require(SharedEngine().bundles().Remove(key, {}).ok());
    }
  }

 private:
  Caller& caller() { return sessions_[who_]->caller; }
  bool Flip() { return TakeBelow(input_, 4) == 0; }
  template <typename Items>
  typename Items::value_type Pick(const Items& items) {
    return items[TakeBelow(input_, items.size())];
  }
  // Mostly up to `most`, and sometimes just beyond it or about to wrap.
  std::uint64_t About(std::uint64_t most) {
    const std::uint64_t number = TakeBelow(input_, 256);
    return number == 255 ? UINT64_MAX : number % (most + 2);
  }
  std::pair<std::uint64_t, std::uint64_t> RangeIn(const Window& window) {
    const std::uint64_t offset = About(window.size / 2);
    return {offset, About(window.size - std::min(offset, window.size))};
  }

  bool Owns(const Handle& handle) const { return handle.live && handle.owner == who_; }
  bool HasRoom() const {
    const auto owned = [this](const Handle& handle) { return Owns(handle); };
    return std::cmp_less(std::ranges::count_if(handles_, owned), kHandleLimit);
  }
  static bool Expect(bool expected, const absl::Status& status,
                     std::source_location at = std::source_location::current()) {
    if (status.ok() != expected) std::fprintf(stderr, "%s\n", status.ToString().c_str());
    Require(status.ok() == expected && (expected || ReasonOf(status) != Reason::kUnknown), at);
    return expected;
  }

  std::optional<std::string> Read(const Handle& handle) {
    auto download = BeginDownload(caller(), {handle.text}, {});
    if (!download.ok()) return std::nullopt;
    std::string bytes;
    while (!download->done()) {
      const auto piece = download->Next(Uninterrupted).value();
      bytes.append(reinterpret_cast<const char*>(piece.bytes.data()), piece.bytes.size());
    }
    return bytes;
  }

  void Allocate() {
    const std::uint64_t size = Pick(std::array{200, 0, 1, 7, 64, 256, 257});
    const auto buffer = server::Allocate(caller(), size, Pick(kDevices));
    if (!Expect(HasRoom(), buffer.status())) return;
    const auto memory = std::make_shared<Memory>(Memory{std::string(size, '\0')});
    handles_.push_back({{memory, 0, size, true}, buffer->handle, who_});
  }

  void Retain() {
    const Handle from = Pick(handles_);
    const auto [offset, size] = RangeIn(from);
    const bool read_only = Flip();
    const auto view = server::Retain(caller(), {from.text, offset, size}, read_only);
    const bool visible = from.live && std::string_view(kTenants[from.owner]) == kTenants[who_];
    if (!Expect(visible && from.Has(offset, size) && HasRoom(), view.status())) return;
    handles_.push_back({{from.memory, from.offset + offset, size, from.writable && !read_only},
                        view->handle,
                        who_});
  }

  void Release() {
    Handle& handle = handles_[TakeBelow(input_, handles_.size())];
    const absl::Status status = caller().Remove<View>(handle.text);
    if (handle.live && Expect(Owns(handle), status)) handle.live = false;
  }

  void Upload() {
    const Handle to = Pick(handles_);
    const auto [offset, size] = RangeIn(to);
    auto upload = BeginUpload(caller(), {to.text, offset, size}, {});
    if (!Expect(Owns(to) && to.Takes(offset, size), upload.status())) return;
    std::string data(size, '\0');
    for (char& byte : data) byte = static_cast<char>(++counter_ % 251);
    const Bytes piece = std::as_bytes(std::span(data));
    Require(upload->Write({&piece, 1}, Uninterrupted).ok() && upload->Finish().ok());
    to.Write(offset, data);
  }

  void Memset() {
    const Handle to = Pick(handles_);
    const auto [offset, size] = RangeIn(to);
    const std::uint8_t value = ++counter_;
    if (Expect(Owns(to) && to.Takes(offset, size),
               server::Memset(caller(), {to.text, offset, size}, value, 1, {.wait = Flip()}))) {
      to.Write(offset, std::string(size, static_cast<char>(value)));
    }
  }

  void Copy() {
    const Handle to = Pick(handles_);
    const Handle from = Pick(handles_);
    const auto [offset, size] = RangeIn(from);
    const std::uint64_t at = About(to.size - std::min(size, to.size));
    if (Expect(Owns(to) && Owns(from) && from.Has(offset, size) && to.Takes(at, size),
               server::Copy(caller(), to.text, at, {from.text, offset, size}, {.wait = Flip()}))) {
      to.Write(at, from.Bytes().substr(offset, size));
    }
  }

  void Download() {
    const Handle from = Pick(handles_);
    Require(Read(from) == (Owns(from) ? std::optional(from.Bytes()) : std::nullopt));
  }

  // A bundle here is one tensor, which is all of a handle.
  void Publish() {
    const Handle from = Pick(handles_);
    const BundleTable::Key key = caller().KeyOf(Pick(kNames));
    const bool copy = Flip();
    Publication publication{.name = key.name, .copy = copy};
    if (Flip()) publication.expected_version = kAbsent;
    const auto layout = TensorLayout::Make(Dtype::kU8, {static_cast<std::int64_t>(from.size)});
    publication.tensors = {{"t", from.text, layout.value()}};

    const auto of_tenant = [&key](const auto& entry) { return entry.first.tenant == key.tenant; };
    const bool fits = bundles_.contains(key)
                          ? !publication.expected_version
                          : std::cmp_less(std::ranges::count_if(bundles_, of_tenant), kBundleLimit);
    const bool allowed = Owns(from) && (copy || from.writable || from.memory->sealed);
    if (!Expect(allowed && fits, server::Publish(caller(), std::move(publication)).status())) {
      return;
    }
    Window bundle{from.memory, from.offset, from.size, false};
    if (copy) bundle = {std::make_shared<Memory>(Memory{from.Bytes()}), 0, from.size};
    bundle.memory->sealed = true;
    bundles_.insert_or_assign(key, bundle);
  }

  void Open() {
    const BundleTable::Key key = caller().KeyOf(Pick(kNames));
    const auto opened = server::Open(caller(), {key.name});
    if (!Expect(bundles_.contains(key) && HasRoom(), opened.status())) return;
    // A copy may begin with padding, which the model lacks.
    Handle handle{bundles_.at(key), opened->buffers.at(0).handle, who_};
    const std::uint64_t padding = opened->manifest->tensors.at(0).layout.offset_bytes();
    if (padding > 0) {
      const std::string bytes = std::string(padding, '\0') + handle.Bytes();
      static_cast<Window&>(handle) = {std::make_shared<Memory>(Memory{bytes, true}), 0,
                                      bytes.size()};
    }
    Require(Read(handle) == handle.Bytes());
    handles_.push_back(handle);
  }

  void Move() {
    const BundleTable::Key key = caller().KeyOf(Pick(kNames));
    const auto moved = server::Move(caller(), {key.name}, Flip() ? "" : Pick(kDevices), {});
    // Only storage that is in two bundles may refuse.
    if (ReasonOf(moved.status()) == Reason::kBusy) {
      Require(SharedEngine().bundles().List(key.tenant).size() > 1);
    } else {
      Expect(bundles_.contains(key), moved.status());
    }
  }

  void Unpublish() {
    const BundleTable::Key key = caller().KeyOf(Pick(kNames));
    Expect(bundles_.erase(key) == 1, SharedEngine().bundles().Remove(key, {}).status());
  }

  // Leases are ordered only by synchronizing. Sometimes one ends and another takes its place.
  void Switch() {
    Require(Synchronize(caller(), {}).ok());
    if (Flip()) {
      sessions_[who_].emplace(kTenants[who_]);
      for (Handle& handle : handles_) handle.live &= handle.owner != who_;
    }
    who_ = TakeBelow(input_, sessions_.size());
  }

  std::string_view input_;
  std::array<std::optional<Session>, kTenants.size()> sessions_;
  std::size_t who_ = 0;
  std::vector<Handle> handles_;
  std::map<BundleTable::Key, Window> bundles_;
  unsigned counter_ = 0;
};

void Fuzz(std::string_view input) {
  Run{input};
  AwaitEmptyEngine();
}

}  // namespace
}  // namespace gpumemd::server

FUZZ_TARGET(gpumemd::server::Fuzz)
