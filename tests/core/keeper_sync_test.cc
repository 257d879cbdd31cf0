#include <sys/socket.h>

#include <array>
#include <thread>

#include "server/device/cpu/private_block.h"
#include "server/engine/engine.h"
#include "server/keeper/protocol.h"
#include "server/keeper/record_store.h"
#include "tests/support/testing.h"

namespace gpumemd::server {
namespace {

// Serves a daemon as the keeper does, until it disconnects. Counts its requests to remove a record.
void CountRemovals(const UniqueFd& socket, int& removals) {
  keeper::RecordStore store(/*capacity=*/100);
  for (auto request = ReceivePacket(socket.get()); request.ok();
       request = ReceivePacket(socket.get())) {
    if (request->text.starts_with("remove ")) ++removals;
    const auto reply = request->text == keeper::kHello ? keeper::RecordStore::Reply()
                                                       : store.Handle(*std::move(request));
    SendPacket(socket.get(), reply.text, reply.descriptors).IgnoreError();
  }
}

Bundle UnexportableBundle(const std::shared_ptr<BlockPool>& pool) {
  pool->AdoptUnreachable(kBlockBytes, "default");  // Charges the pool for the block below.
  const auto arena = std::make_shared<Arena>(pool, Account{"default"});
  const auto block = arena->Adopt(Must(PrivateBlock::Create(kBlockBytes)), /*block_name=*/1);
  Bundle bundle{.manifest = std::make_shared<Manifest>()};
  bundle.SetBuffers({View(Storage::Adopt(arena, block->AdoptRange(0, 1), 1, /*staging=*/false))});
  return bundle;
}

TEST(KeeperSyncTest, ABundleThatCannotBeExportedIsNotTriedAgain) {
  std::array<int, 2> ends{};
  ASSERT_EQ(::socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
  int removals = 0;
  {
    const std::jthread served([&] { CountRemovals(UniqueFd(ends[1]), removals); });
    const auto connect = [&ends] { return KeeperLink::Greet(UniqueFd(ends[0]), {}); };
    const auto engine =
        Must(Engine::Create(Must(OpenBackend({.choice = BackendChoice::kCpu, .cpu_bytes = kGiB})),
                            {.keeper = KeeperOptions{"the keeper", connect}}));
    const auto pool = Must(engine->pools().FindPool("cpu", /*pinned=*/false));
    EXPECT_FALSE(Must(engine->bundles().Put({"default", "x"}, UnexportableBundle(pool), {})).kept);
    engine->Close();  // Refills the keeper.
  }
  EXPECT_EQ(removals, 1);  // Of any earlier version.
}

}  // namespace
}  // namespace gpumemd::server
