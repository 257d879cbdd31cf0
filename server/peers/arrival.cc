#include "server/peers/arrival.h"

#include <algorithm>

#include "common/status.h"
#include "server/device/cpu/patch.h"
#include "server/log/log.h"
#include "server/peers/digest.h"
#include "server/peers/fleet.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

// One connection fills neither a fast network nor, with its one thread at each end, a bus.
constexpr std::size_t kConnections = 12;

absl::Status WrongBytes(std::string_view what) { return MakeError(Reason::kBadFile, what); }

}  // namespace

absl::StatusOr<std::unique_ptr<Arrival>> Arrival::Begin(Peers& peers, const Params& params,
                                                        Interrupt interrupt) {
  ASSIGN_OR_RETURN(BundleChunks::Pointer draft,
                   BundleChunks::OfDraft(peers.context(), params.draft));
  std::size_t missing = 0;
  for (std::uint64_t bytes = 0; bytes < params.bytes && missing < draft->chunks().size();)
    bytes += draft->chunks()[missing++].size;
  std::unique_ptr<Arrival> arrival(new Arrival(
      peers, params,
      peers.shares().BeginArrival(params.name.tenant, params.key, std::move(draft), missing)));
  RETURN_IF_ERROR(arrival->ChooseBase(interrupt));
  peers.deltas().Link(params.name, params.draft);
  return arrival;
}

Arrival::Arrival(Peers& peers, const Params& params, std::shared_ptr<Share> share)
    : peers_(peers),
      name_(params.name),
      done_(params.done),
      received_(peers.context().leases.TenantNamed(name_.tenant).transferred(Transfer::kFromPeer)),
      share_(std::move(share)),
      own_{params.key, share_->ticket()} {}

Arrival::~Arrival() {
  if (share_->ticket() == kComplete) return;
  share_->Abandon();
  const std::weak_ptr<Share> held = std::exchange(share_, nullptr);
  PollUntil(Uninterrupted, [&held] { return held.expired(); }).IgnoreError();
}

absl::Status Arrival::ChooseBase(Interrupt interrupt) {
  const auto current = BundleChunks::OfCurrent(peers_.context(), name_);
  if (!current.ok()) return absl::OkStatus();
  // Hashing another model in a lower tier would take long, and be of no use.
  const Bundle& earlier = (*current)->bundle();
  if (!earlier.resident() &&
      earlier.info.tensor_count != bundle().bundle().manifest->CountTensors()) {
    return absl::OkStatus();
  }
  if (const auto digests = DigestsOf(**current, interrupt); digests.ok()) {
    base_ = *current;
    base_digest_ = digests->of_bytes;
    if (!peers_.options().fleet.empty()) base_->content().MarkShared();
  }
  return interrupt();
}

absl::Status Arrival::TakeFromFleet(Interrupt interrupt) {
  std::set<std::uint64_t> failed_once;
  std::set<std::uint64_t> failed_twice;
  // If parents give up, the source is probably down, and it would take too long for each daemon to
  // find that out only after the one before it.
  for (int given_up = 0; given_up < 2 && !filled();) {
    ASSIGN_OR_RETURN(const auto parent,
                     ChooseParent(peers_, name_.tenant, own_, failed_twice, interrupt));
    if (!parent) break;
    const auto hold = peers_.Dial(parent->peer, name_.tenant);
    absl::Status status = hold.ok() ? (*hold)->HoldContent(own_, interrupt) : hold.status();
    if (status.ok()) status = TakeFrom(parent->peer, interrupt);
    RETURN_IF_ERROR(interrupt());
    if (status.ok()) break;
    Log(Level::kWarning, "cannot copy {} from a peer: {}", Quote(name_.name), MessageOf(status));
    ++peers_.retry_policy().retries;
    if (ReasonOf(status) == Reason::kAbandoned) ++given_up;
    if (!failed_once.insert(parent->instance).second) failed_twice.insert(parent->instance);
  }
  return absl::OkStatus();
}

absl::Status Arrival::TakeFrom(const PeerAddress& peer, Interrupt interrupt) {
  const std::vector<std::uint64_t> missing = share_->MissingChunks();
  const std::size_t connections = std::min(kConnections, missing.size());
  std::atomic<bool> doubts_base = false;
  const auto read = [&](int, std::uint64_t first, Interrupt stop) -> absl::Status {
    ChunksWanted wanted{own_, {}, base_ ? base_digest_ : ""};
    for (std::size_t i = first; i < missing.size(); i += connections) {
      wanted.indices.push_back(missing[i]);
      if (base_)
        wanted.base_hashes.push_back(base_->content().HashOf(missing[i]).value_or(ChunkHash()));
    }
    std::size_t taken = 0;
    const auto take = [&](const ChunkMessage& message) -> absl::Status {
      const bool expected = taken < wanted.indices.size() && message.index == wanted.indices[taken];
      ++taken;
      absl::Status status =
          expected ? Take(message) : WrongBytes("it sent another chunk than the next");
      if (ReasonOf(status) != Reason::kBadFile) return status;
      if (!message.codec) doubts_base = true;
      return Error(Reason::kUnreachable, "wrong bytes from {}: {}", peer.address.ToString(),
                   MessageOf(status));
    };
    ASSIGN_OR_RETURN(const auto link, peers_.Dial(peer, name_.tenant));
    RETURN_IF_ERROR(link->ReadChunks(wanted, take, stop));
    if (taken == wanted.indices.size()) return absl::OkStatus();
    return Error(Reason::kUnreachable, "{} sent only some of the chunks", peer.address.ToString());
  };
  absl::Status status = InParallel(static_cast<int>(connections), connections, read, interrupt);
  if (doubts_base) base_ = nullptr;
  return status;
}

absl::Status Arrival::Take(const ChunkMessage& message) {
  for (const Bytes piece : message.data) received_ += piece.size();
  ASSIGN_OR_RETURN(const PlainChunk chunk, bundle().Plain(message.index));
  RETURN_IF_ERROR(message.codec ? bundle().Unpack(message.index, *message.codec, message.data)
                                : Patch(message, chunk));
  ASSIGN_OR_RETURN(const ChunkHash hash, chunk.Hash());
  if (hash != message.hash) return WrongBytes("a chunk does not have its hash");
  bundle().content().SetHash(message.index, hash);
  share_->NoteFilled(message.index, chunk.size);
  done_ += chunk.size;
  return absl::OkStatus();
}

absl::Status Arrival::Patch(const ChunkMessage& message, const PlainChunk& chunk) const {
  if (!base_ || !base_->HasLike(bundle(), message.index)) return WrongBytes("a patch has no base");
  ASSIGN_OR_RETURN(const PlainChunk earlier, base_->Plain(message.index));
  RETURN_IF_ERROR(chunk.CopyFrom(earlier));
  std::vector<std::byte> joined;
  for (const Bytes piece : message.data) joined.insert(joined.end(), piece.begin(), piece.end());
  Bytes rest = joined;
  for (const std::uint64_t size : message.patch_sizes) {
    if (size > rest.size() || !patch::IsWellFormed(rest.first(size), chunk.size)) {
      return WrongBytes("a patch is malformed");
    }
    RETURN_IF_ERROR(chunk.Apply(rest.first(size)));
    rest = rest.subspan(size);
  }
  return absl::OkStatus();
}

std::vector<ByteRange> Arrival::MissingRanges() const {
  std::vector<ByteRange> ranges;
  for (const std::uint64_t index : share_->MissingChunks()) {
    const std::uint64_t begin = index * packing::kChunkBytes;
    if (ranges.empty() || ranges.back().end != begin) ranges.push_back({begin});
    ranges.back().end = begin + bundle().chunks()[index].size;
  }
  return ranges;
}

std::function<void(ByteRange)> Arrival::FillObserver() const {
  return [weak = std::weak_ptr(share_)](ByteRange range) {
    const std::shared_ptr<Share> share = weak.lock();
    while (share && range.begin < range.end) {
      const std::uint64_t index = range.begin / packing::kChunkBytes;
      const std::uint64_t end = std::min(range.end, (index + 1) * packing::kChunkBytes);
      share->NoteFilled(index, end - std::exchange(range.begin, end));
    }
  };
}

}  // namespace gpumemd::server
