// Cutting copies into what a shader can see, with windows far smaller than any device's.

#include "server/device/vulkan/windows.h"

#include <random>

#include "server/device/cpu/strided.h"
#include "tests/support/testing.h"

namespace gpumemd::server::vulkan {
namespace {

// The destination is a padded array; the source has any strides, so that its rows may interleave.
Axes RandomAxes(std::int64_t element_bytes, std::mt19937& random) {
  const auto between = [&random](int low, int high) -> std::int64_t {
    return std::uniform_int_distribution(low, high)(random);
  };
  Axes axes;
  std::int64_t stride = element_bytes;
  for (std::int64_t rank = between(0, 5); rank > 0; --rank) {
    stride += between(0, 1) * between(0, 9);
    axes.push_back({between(1, 6), stride * (between(0, 3) == 0 ? -1 : 1), between(-300, 300)});
    stride *= axes.back().extent;
  }
  return axes;
}

TEST(WindowsTest, ThePartsFitAndDoAllOfTheCopyOnce) {
  constexpr std::size_t kMiddle = 1 << 19;
  const Windows windows{.alignment = 16, .max_bytes = 160, .segment_bytes = 1024};
  ByteVector source = RandomBytes(2 * kMiddle);
  BorrowedBlock from(source);
  std::mt19937 random(1);
  for (int i = 0; i < 300; ++i) {
    const std::int64_t element_bytes = std::array{1, 2, 3, 16, 40}[i % 5];
    const Axes axes = RandomAxes(element_bytes, random);
    const std::uint64_t to_offset = kMiddle + (random() % 1024);
    const BlockAddress origin{&from, kMiddle + (random() % 1024)};
    ByteVector expected(2 * kMiddle);
    ByteVector found(2 * kMiddle);
    BorrowedBlock whole(expected);
    BorrowedBlock in_parts(found);
    CopyOnCpu({{&whole, to_offset}, origin, element_bytes, axes}, 1);

    const StridedCopy copy({&in_parts, to_offset}, origin, element_bytes, axes);
    std::int64_t bytes = 0;
    ASSERT_OK(windows.Cut(copy, [&](const StridedCopy& part) {
      for (const Span span : {Span::Of(part.to(), part.axes(), &Axis::to),
                              Span::Of(part.from(), part.axes(), &Axis::from)}) {
        EXPECT_LE(span.end - (span.begin / 16 * 16), windows.max_bytes);
        EXPECT_EQ(span.begin / windows.segment_bytes, (span.end - 1) / windows.segment_bytes);
      }
      bytes += part.bytes();
      CopyOnCpu(part, 1);
      return absl::OkStatus();
    }));
    ASSERT_EQ(bytes, copy.bytes()) << i;
    ASSERT_TRUE(SameBytes(found, expected)) << i;
  }
}

TEST(WindowsTest, ALargeTransposeHasFewParts) {
  constexpr std::int64_t kRows = 40'009;
  constexpr std::int64_t kColumns = 50'021;
  const StridedCopy copy({}, {}, 2, {{kRows, 2, 2 * kColumns}, {kColumns, 2 * kRows, 2}});
  int parts = 0;
  ASSERT_OK((Windows{256, kGiB, kGiB}.Cut(copy, [&parts](const StridedCopy&) {
    ++parts;
    return absl::OkStatus();
  })));
  // Each end has four segments, and three rows that are in two.
  EXPECT_LE(parts, 100);
}

TEST(WindowsTest, ASourceThatInterleavesAcrossASegmentsEndMayBeRefused) {
  Axes axes;
  for (int i = 0; i < 28; ++i) axes.push_back({2, std::int64_t{1} << i, 1000 + (2 * i)});
  const Windows windows{256, kGiB, kGiB};
  EXPECT_OK(windows.ExpectFewParts({{}, {}, 1, axes}));
  EXPECT_FAILS(kUnsupported, "copy it in parts",
               windows.ExpectFewParts({{}, {nullptr, kGiB - 14'000}, 1, axes}));
}

}  // namespace
}  // namespace gpumemd::server::vulkan
