#include "client/cpp/transfer/grpc_transfer.h"

#include <grpcpp/impl/codegen/proto_utils.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <mutex>

#include "client/cpp/session/transport.h"
#include "client/cpp/transfer/multi_call_write.h"
#include "client/cpp/transfer/stripes.h"
#include "common/base/bytes.h"
#include "common/lender.h"
#include "common/wire/transport.h"

namespace gpumemd::internal {
namespace {

constexpr std::uint64_t kMessageBytes = 2 * kMiB;
// A stripe is one call: the unit in which work is shared between connections, and retried. It is
// short because gRPC widens its window until a slower receiver would buffer all of a long one.
constexpr std::uint64_t kLongestStripe = 8 * kMiB;
constexpr std::uint64_t kShortestStripe = 512 * kKiB;

// gRPC allocates a buffer for each read, and by default glibc gives such buffers back to the
// kernel, so that a download spends much of its time on page faults. glibc stops doing that for
// sizes up to the largest block that it has seen freed, unless the program has chosen its own
// settings.
void RaiseMallocThresholds() {
  static std::once_flag once;
  std::call_once(once, [] {
    void* volatile block = std::malloc(30 * kMiB);
    std::free(block);
  });
}

absl::Status RunOverConnections(Connection& connection, const core::Transfer& transfer,
                                absl::FunctionRef<absl::Status(const Stripe&)> move) {
  const ClientOptions& options = connection.options();
  const std::uint64_t share = RoundUp((transfer.size / options.connections) + 1, kShortestStripe);
  const StripePlan plan{transfer.size, std::min(share, kLongestStripe), options.connections,
                        options.timeout,
                        [&connection] { connection.transport().SeverBulkChannels(); }};
  return RunStripes(
      connection.session().executor(), plan, transfer.monitor, [&](const Stripe& stripe) {
        return FromAbseil(connection.calls().ExplainCancellation(move(stripe), stripe.stop));
      });
}

template <typename Message>
Message RangeOf(const core::Transfer& transfer, const Stripe& stripe) {
  Message message;
  message.set_handle(std::string(transfer.handle));
  message.set_offset_bytes(transfer.offset + stripe.offset);
  message.set_size_bytes(stripe.size);
  message.set_stream(std::string(transfer.stream));
  return message;
}

absl::Status CallFor(Connection& connection, const Stripe& stripe,
                     absl::FunctionRef<grpc::Status(Attempt&)> body) {
  return connection.calls().Transfer(stripe.worker, [&](Attempt& attempt) {
    const std::stop_callback cancel(stripe.stop, [&attempt] { attempt.context.TryCancel(); });
    return body(attempt);
  });
}

grpc::Status SendStripe(Attempt& attempt, const Stripe& stripe, const v1::UploadRequest& header,
                        Bytes data, const Lender::Loan& loan) {
  v1::UploadResponse response;
  attempt.context.set_initial_metadata_corked(true);
  const auto writer =
      attempt.Writer<grpc::ByteBuffer>("/gpumemd.v1.DaemonService/Upload", response);
  for (std::uint64_t sent = 0; sent < data.size();) {
    const Bytes part = data.subspan(sent, std::min(kMessageBytes, data.size() - sent));
    const grpc::ByteBuffer message =
        wire::FrameChunk(sent == 0 ? header.SerializeAsString() : "",
                         v1::UploadRequest::kDataFieldNumber, part, loan);
    sent += part.size();
    grpc::WriteOptions options;
    if (sent == data.size()) options.set_last_message();
    if (!writer->Write(message, options)) break;
    stripe.moved(sent);
  }
  return writer->Finish();
}

// The stripes of one upload. Even a single one may take several calls, as it can be retried.
class StripedUpload {
 public:
  StripedUpload(Connection& connection, const core::Transfer& transfer)
      : connection_(connection),
        transfer_(transfer),
        write_(connection),
        whole_(write_.Declare(transfer.offset, transfer.size)) {}

  // Thread-safe.
  absl::Status Send(const Stripe& stripe, Bytes data, const Lender::Loan& loan) {
    v1::UploadRequest header;
    *header.mutable_header() = RangeOf<v1::UploadHeader>(transfer_, stripe);
    *header.mutable_header()->mutable_part_of() = whole_;
    int tries = 0;
    return CallFor(connection_, stripe, [&](Attempt& attempt) {
      if (++tries > 1) repeated_ = true;
      return SendStripe(attempt, stripe, header, data, loan);
    });
  }

  // After all stripes have succeeded.
  absl::Status Finish() {
    if (repeated_) return write_.End();  // A repeat may have opened the write again.
    write_.MarkCovered();
    return absl::OkStatus();
  }

 private:
  Connection& connection_;
  const core::Transfer& transfer_;
  MultiCallWrite write_;
  const v1::Write whole_;
  std::atomic<bool> repeated_ = false;
};

grpc::Status ReceiveStripe(Attempt& attempt, const Stripe& stripe,
                           const v1::DownloadRequest& request, MutableBytes out) {
  const auto reader =
      attempt.Reader<grpc::ByteBuffer>("/gpumemd.v1.DaemonService/Download", request);
  std::uint64_t received = 0;
  bool well_formed = true;
  for (grpc::ByteBuffer message; reader->Read(&message);) {
    const auto chunk = wire::ParseChunk(message, v1::DownloadResponse::kDataFieldNumber);
    well_formed = chunk.ok() && chunk->payload_size <= out.size() - received;
    if (!well_formed) {
      attempt.context.TryCancel();
      break;
    }
    for (const Bytes piece : chunk->payload) {
      // Not std::ranges::copy, which GCC 12 compiles to a loop over single bytes.
      if (!piece.empty()) std::memcpy(out.data() + received, piece.data(), piece.size());
      received += piece.size();
    }
    stripe.moved(received);
  }
  grpc::Status status = reader->Finish();
  if (well_formed && (!status.ok() || received == out.size())) return status;
  return {grpc::StatusCode::DATA_LOSS, "the daemon did not send the bytes that were asked for"};
}

}  // namespace

absl::Status UploadOverGrpc(Connection& connection, const core::Transfer& transfer, Bytes data) {
  // gRPC reads the caller's memory in place, and may go on after a failed call has returned.
  const Lender lender;
  const Lender::Loan loan = lender.Lend();

  StripedUpload upload(connection, transfer);
  RETURN_IF_ERROR(RunOverConnections(connection, transfer, [&](const Stripe& stripe) {
    return upload.Send(stripe, data.subspan(stripe.offset, stripe.size), loan);
  }));
  return upload.Finish();
}

absl::Status DownloadOverGrpc(Connection& connection, const core::Transfer& transfer,
                              MutableBytes out) {
  RaiseMallocThresholds();
  return RunOverConnections(connection, transfer, [&](const Stripe& stripe) {
    const auto request = RangeOf<v1::DownloadRequest>(transfer, stripe);
    return CallFor(connection, stripe, [&](Attempt& attempt) {
      return ReceiveStripe(attempt, stripe, request, out.subspan(stripe.offset, stripe.size));
    });
  });
}

absl::Status FillOverGrpc(Connection& connection, const core::Transfer& transfer,
                          const core::Reader& read) {
  StripedUpload upload(connection, transfer);
  const auto move = [&](const Stripe& stripe) -> absl::Status {
    // Shared with gRPC, which may still read it after a failed call.
    const std::shared_ptr<std::byte[]> memory(new std::byte[stripe.size]);
    const MutableBytes data(memory.get(), stripe.size);
    RETURN_IF_ERROR(read(stripe.offset, data));
    return upload.Send(stripe, data, memory);
  };
  RETURN_IF_ERROR(RunOverConnections(connection, transfer, move));
  return upload.Finish();
}

}  // namespace gpumemd::internal
