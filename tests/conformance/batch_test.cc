#include "tests/conformance/fixture.h"

namespace gpumemd {
namespace {

using BatchTest = ConformanceTest;

TEST_F(BatchTest, UsesItsOwnResults) {
  const ByteVector data = RandomBytes(100);
  ByteVector middle(10);
  Batch batch;
  const auto scratch = batch.Allocate(100);
  batch.Upload(scratch, data);
  const auto part = batch.View(scratch, {.offset = 40, .size = 10});
  const auto kept = batch.Allocate(10, {"cpu:1"});
  batch.Copy(kept, part);
  const auto event = batch.RecordEvent();
  batch.WaitEvent(event);
  batch.Download(kept, middle);
  batch.Release(scratch);
  batch.Release(part);
  batch.Synchronize();

  const BatchResult result = client().Run(batch);
  ASSERT_OK(result.status());
  EXPECT_TRUE(SameBytes(middle, std::span(data).subspan(40, 10)));
  EXPECT_TRUE(Holds(Must(result.Get(kept)), middle));
  EXPECT_TRUE(Must(Must(result.Get(event)).Query()));
  EXPECT_FAILS(kUnknownHandle, "released", result.Get(scratch));
  EXPECT_EQ(usage().used_bytes, 10);
}

TEST_F(BatchTest, StopsAtItsFirstFailureAndUndoesNothing) {
  Batch batch;
  const auto buffer = batch.Allocate(8);
  batch.Memset(buffer, 1);
  batch.Memset(buffer, 2, {.size = 9});
  batch.Memset(buffer, 3);
  const auto never = batch.Allocate(8);
  const BatchResult result = client().Run(batch);
  EXPECT_FAILS(kOutOfRange, "operation 2: memset of 9 bytes", result.status());
  EXPECT_EQ(result.completed(), 2);
  EXPECT_TRUE(Holds(Must(result.Get(buffer)), Filled(8, 1)));
  EXPECT_FAILS(kOutOfRange, "operation 2", result.Get(never));
}

TEST_F(BatchTest, IsBounded) {
  const Limits limits = client().info().limits;
  Batch batch;
  for (std::uint64_t i = 0; i < limits.batch_operations; ++i) batch.Allocate(1);
  EXPECT_OK(client().Run(batch).status());
  batch.Allocate(1);
  EXPECT_FAILS(kLimitExceeded, "16385 operations", client().Run(batch).status());

  ByteVector out(limits.batch_download_bytes + 1);
  Batch download;
  download.Download(download.Allocate(out.size()), out);
  EXPECT_FAILS(kLimitExceeded, "downloads", client().Run(download).status());

  Batch forward;
  forward.Memset(Planned<Buffer>{5}, 0);
  EXPECT_FAILS(kInvalidArgument, "earlier operation", client().Run(forward).status());
}

TEST_F(BatchTest, DoesNothingIfANameCannotBeSent) {
  std::vector<Batch> batches(3);
  for (Batch& batch : batches) batch.Allocate(8);
  batches[0].Allocate(8, {"\xff"});
  batches[1].WaitEvent(client().BorrowEvent("\xff"));
  batches[2].CreateCopyPlan({.source = {.devices = {"\xff"}}});
  for (const Batch& batch : batches) {
    const BatchResult result = client().Run(batch);
    EXPECT_FAILS(kInvalidArgument, "UTF-8", result.status());
    EXPECT_EQ(usage().handles, 0);
  }
}

}  // namespace
}  // namespace gpumemd
