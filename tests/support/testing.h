// What all C++ tests share.

#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <random>
#include <span>
#include <stdexcept>
#include <thread>
#include <vector>

#include "common/size.h"
#include "common/status.h"

#define EXPECT_OK(...) EXPECT_TRUE(::gpumemd::Succeeds(::gpumemd::StatusOf(__VA_ARGS__)))
#define ASSERT_OK(...) ASSERT_TRUE(::gpumemd::Succeeds(::gpumemd::StatusOf(__VA_ARGS__)))
// The message must contain `text`.
#define EXPECT_FAILS(reason, text, ...) \
  EXPECT_TRUE(::gpumemd::Fails(::gpumemd::StatusOf(__VA_ARGS__), ::gpumemd::Reason::reason, text))

namespace gpumemd {

using ByteVector = std::vector<std::byte>;

inline testing::AssertionResult Succeeds(const absl::Status& status) {
  return testing::AssertionResult(status.ok()) << status.ToString();
}

inline testing::AssertionResult Fails(const absl::Status& status, Reason reason,
                                      std::string_view text) {
  const bool has_text = MessageOf(status).find(text) != std::string::npos;
  return testing::AssertionResult(!status.ok() && ReasonOf(status) == reason && has_text)
         << status.ToString();
}

// The value; an error ends the test as a failure.
template <template <typename> class Result, typename T>
T Must(Result<T> result) {
  if (!result.ok()) throw std::runtime_error(absl::Status(result.status()).ToString());
  return *std::move(result);
}

inline testing::AssertionResult SameBytes(std::span<const std::byte> found,
                                          std::span<const std::byte> expected) {
  if (found.size() == expected.size() &&
      (found.empty() || std::memcmp(found.data(), expected.data(), found.size()) == 0)) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure()
         << found.size() << " bytes differ from the expected " << expected.size() << " at offset "
         << std::ranges::mismatch(found, expected).in1 - found.begin();
}

inline ByteVector RandomBytes(std::size_t size, std::uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  ByteVector bytes(RoundUp(size, sizeof(std::uint64_t)));
  for (std::size_t i = 0; i < bytes.size(); i += sizeof(std::uint64_t)) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[i], &word, sizeof word);
  }
  bytes.resize(size);
  return bytes;
}

inline ByteVector Filled(std::size_t size, int value) {
  return ByteVector(size, static_cast<std::byte>(value));
}

// Whether `condition` comes true within `limit`.
inline bool Eventually(const std::function<bool()>& condition,
                       std::chrono::milliseconds limit = std::chrono::seconds(20)) {
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (!condition()) {
    if (std::chrono::steady_clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace gpumemd
