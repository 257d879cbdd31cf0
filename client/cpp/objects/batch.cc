#include "gpumemd/batch.h"

#include <algorithm>
#include <map>
#include <set>
#include <variant>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/objects/batch_runner.h"
#include "client/cpp/objects/reference.h"
#include "client/cpp/objects/requests.h"
#include "common/base/bytes.h"
#include "common/wire/messages.h"

namespace gpumemd {

using internal::PrivateAccess;

struct Batch::Contents {
  v1::Operation& Add() { return *request.add_operations(); }
  std::size_t last() const { return request.operations_size() - 1; }

  v1::BatchRequest request;
  // Why the request cannot be sent, if so.
  absl::Status invalid;
  bool synchronizes = false;
  std::set<std::shared_ptr<internal::Reference>> kept;
  // By the index of the operation.
  absl::flat_hash_map<std::size_t, MutableBytes> downloads;
  // By the index of the release: what it releases, which is kept or was planned.
  std::vector<std::pair<std::size_t, std::variant<internal::Reference*, std::size_t>>> releases;
};

struct BatchResult::Contents {
  ~Contents() {
    connection->releases().Group([this] { made.clear(); });
  }

  template <typename T>
  absl::StatusOr<T> Get(std::size_t index) const {
    const auto found = made.find(index);
    if (found != made.end() && std::holds_alternative<T>(found->second)) {
      return std::get<T>(found->second);
    }
    if (index >= completed) RETURN_IF_ERROR(status);
    return Error(Reason::kUnknownHandle, "what operation {} made was released in the batch", index);
  }

  std::shared_ptr<internal::Connection> connection;
  absl::Status status;
  std::size_t completed = 0;
  std::map<std::size_t, std::variant<Buffer, Event, CopyPlan>> made;
};

Batch::Batch() : contents_(std::make_unique<Contents>()) {}
Batch::Batch(Batch&& other) noexcept
    : contents_(std::exchange(other.contents_, std::make_unique<Contents>())) {}
Batch& Batch::operator=(Batch&& other) noexcept {
  std::swap(contents_, other.contents_);
  return *this;
}
Batch::~Batch() = default;

std::size_t Batch::size() const { return contents_->request.operations_size(); }

template <typename T>
std::string Batch::Name(Operand<T> operand) {
  if (operand.object_ == nullptr) return absl::StrCat("$", operand.index_);
  const auto& reference = PrivateAccess::ReferenceOf(*operand.object_);
  contents_->kept.insert(reference);
  return reference->id();
}

template <typename T>
void Batch::NoteRelease(Operand<T> operand) {
  if (operand.object_ == nullptr) {
    contents_->releases.emplace_back(contents_->last(), operand.index_);
  } else {
    contents_->releases.emplace_back(contents_->last(),
                                     PrivateAccess::ReferenceOf(*operand.object_).get());
  }
}

void Batch::Keep(const Stream* stream) {
  if (stream != nullptr) contents_->kept.insert(PrivateAccess::ReferenceOf(*stream));
}

Planned<Buffer> Batch::Allocate(std::uint64_t size, const AllocateOptions& options) {
  contents_->invalid.Update(ExpectUtf8("the device", options.device));
  *contents_->Add().mutable_allocate() = internal::AllocateRequest(size, options);
  return {contents_->last()};
}

Planned<Buffer> Batch::View(Operand<Buffer> buffer, const ViewOptions& options) {
  *contents_->Add().mutable_retain() = internal::RetainRequest(Name(buffer), options);
  return {contents_->last()};
}

void Batch::Release(Operand<Buffer> buffer) {
  *contents_->Add().mutable_release() = internal::ReleaseRequest(Name(buffer));
  NoteRelease(buffer);
}

void Batch::Upload(Operand<Buffer> buffer, Bytes data, const TransferOptions& options) {
  Keep(options.stream);
  v1::UploadRequest& request = *contents_->Add().mutable_upload();
  request = internal::UploadRequest(Name(buffer), options.offset, data.size(), options.stream);
  request.mutable_data()->assign(reinterpret_cast<const char*>(data.data()), data.size());
}

void Batch::Download(Operand<Buffer> buffer, MutableBytes out, const TransferOptions& options) {
  Keep(options.stream);
  *contents_->Add().mutable_download() =
      internal::DownloadRequest(Name(buffer), options.offset, out.size(), options.stream);
  contents_->downloads.emplace(contents_->last(), out);
}

void Batch::Memset(Operand<Buffer> buffer, std::uint32_t value, const MemsetOptions& options) {
  Keep(options.stream);
  *contents_->Add().mutable_memset() = internal::MemsetRequest(Name(buffer), value, options);
}

void Batch::Copy(Operand<Buffer> destination, Operand<Buffer> source, const CopyOptions& options) {
  Keep(options.stream);
  *contents_->Add().mutable_copy() =
      internal::CopyRequest(Name(destination), Name(source), options);
}

Planned<CopyPlan> Batch::CreateCopyPlan(const CopySpec& spec) {
  const auto request = internal::CreateCopyPlanRequest(spec);
  contents_->invalid.Update(request.status());
  *contents_->Add().mutable_create_copy_plan() = request.value_or(v1::CreateCopyPlanRequest());
  return {contents_->last()};
}

void Batch::RunCopyPlan(Operand<CopyPlan> plan, const std::vector<ShardOperand>& destination,
                        const std::vector<ShardOperand>& source, const RunOptions& options) {
  for (const Stream& stream : options.streams) Keep(&stream);
  v1::RunCopyPlanRequest& request = *contents_->Add().mutable_run_copy_plan();
  request = internal::RunCopyPlanRequest(Name(plan), options);
  for (const ShardOperand& shard : destination) {
    *request.add_destination() = internal::ShardMessage(Name(shard.buffer), shard.offset);
  }
  for (const ShardOperand& shard : source) {
    *request.add_source() = internal::ShardMessage(Name(shard.buffer), shard.offset);
  }
}

void Batch::Release(Operand<CopyPlan> plan) {
  contents_->Add().mutable_destroy_copy_plan()->set_plan(Name(plan));
  NoteRelease(plan);
}

Planned<Event> Batch::RecordEvent(const Stream* stream) {
  Keep(stream);
  *contents_->Add().mutable_record_event() = internal::RecordEventRequest(stream);
  return {contents_->last()};
}

void Batch::WaitEvent(Operand<Event> event, const Stream* stream) {
  Keep(stream);
  std::string id = Name(event);
  contents_->invalid.Update(ExpectUtf8("the event", id));
  *contents_->Add().mutable_wait_event() = internal::WaitEventRequest(std::move(id), stream);
}

void Batch::Synchronize(const Stream* stream) {
  Keep(stream);
  contents_->synchronizes = true;
  *contents_->Add().mutable_synchronize() = internal::SynchronizeRequest(stream);
}

const absl::Status& BatchResult::status() const { return contents_->status; }
std::size_t BatchResult::completed() const { return contents_->completed; }

absl::StatusOr<Buffer> BatchResult::Get(Planned<Buffer> buffer) const {
  return contents_->Get<Buffer>(buffer.index);
}

absl::StatusOr<Event> BatchResult::Get(Planned<Event> event) const {
  return contents_->Get<Event>(event.index);
}

absl::StatusOr<CopyPlan> BatchResult::Get(Planned<CopyPlan> plan) const {
  return contents_->Get<CopyPlan>(plan.index);
}

namespace {

BatchResult RunBatch(const std::shared_ptr<internal::Connection>& connection, const Batch& batch,
                     bool name_operation) {
  const auto& contents = PrivateAccess::ContentsOf(batch);
  const auto result = PrivateAccess::NewContents<BatchResult>();
  result->connection = connection;
  google::protobuf::Arena arena;  // Thousands of small results are cheaper in one.
  v1::BatchResponse& response = *v1::BatchResponse::default_instance().New(&arena);
  result->status = contents.invalid;
  if (contents.synchronizes) result->status.Update(WaitForKernels(*connection));
  // The client's own staging may hold the pinned memory that the batch needs. It is released
  // beforehand, because a batch cannot be retried.
  const auto pins = [](const v1::Operation& operation) {
    return operation.has_allocate() && operation.allocate().pinned();
  };
  if (result->status.ok() && std::ranges::any_of(contents.request.operations(), pins)) {
    result->status = connection->ReleaseStaging().status();
  }
  if (result->status.ok()) {
    const auto call = [&] { return connection->calls().Unary(contents.request, response); };
    // One that names no object, and waits for no earlier work, is as good on a new lease.
    result->status =
        contents.kept.empty() && !contents.synchronizes ? Recovering(connection, call) : call();
  }
  result->completed = response.results_size();
  if (response.has_failure()) {
    result->status = wire::FromProto(response.failure());
    if (name_operation) {
      result->status = Annotate(result->status, fmt::format("operation {}", result->completed));
    }
  }

  std::vector<bool> released(result->completed);
  for (const auto& [index, what] : contents.releases) {
    if (index >= result->completed) continue;
    if (const auto* reference = std::get_if<internal::Reference*>(&what)) {
      (*reference)->Disown();
    } else {
      released.at(std::get<std::size_t>(what)) = true;
    }
  }
  for (std::size_t index = 0; index < result->completed; ++index) {
    const v1::Result& entry = response.results(static_cast<int>(index));
    if (released[index]) continue;
    if (entry.has_allocate() || entry.has_retain()) {
      const v1::Buffer& made =
          entry.has_allocate() ? entry.allocate().buffer() : entry.retain().buffer();
      result->made.emplace(index, AdoptBuffer(connection, made));
    } else if (entry.has_record_event()) {
      result->made.emplace(index, AdoptEvent(connection, entry.record_event().event()));
    } else if (entry.has_create_copy_plan()) {
      result->made.emplace(index, AdoptPlan(connection, entry.create_copy_plan()));
    } else if (const auto out = contents.downloads.find(index); out != contents.downloads.end()) {
      entry.download().data().copy(reinterpret_cast<char*>(out->second.data()), out->second.size());
    }
  }
  return PrivateAccess::Make<BatchResult>(result);
}

}  // namespace

BatchResult Client::Run(const Batch& batch) const {
  return RunBatch(connection_, batch, /*name_operation=*/true);
}

BatchResult internal::RunAsOneCall(const std::shared_ptr<Connection>& connection,
                                   const Batch& batch) {
  return RunBatch(connection, batch, /*name_operation=*/false);
}

absl::Status internal::RunOperations(Connection& connection,
                                     std::span<const v1::Operation> operations) {
  while (!operations.empty()) {
    const auto some = operations.first(
        std::min<std::size_t>(operations.size(), connection.info().limits.batch_operations));
    v1::BatchRequest request;
    request.mutable_operations()->Add(some.begin(), some.end());
    ASSIGN_OR_RETURN(const auto response, connection.Call<v1::BatchResponse>(request));
    if (response.has_failure()) return wire::FromProto(response.failure());
    operations = operations.subspan(some.size());
  }
  return absl::OkStatus();
}

}  // namespace gpumemd
