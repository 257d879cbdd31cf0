// The ring: messages between a client and the daemon, in memory that they share. ring_protocol.h
// says what they mean.

#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <memory>
#include <optional>
#include <string_view>

#include "common/base/ring_protocol.h"
#include "common/base/spinner.h"
#include "common/base/status.h"
#include "common/base/unique_fd.h"

namespace gpumemd::ring {

// The messages of one side. Message n, counted from 1, has slot n % kSlots.
struct Queue {
  struct alignas(128) Slot {
    // Written last. From the highest bit: 32 bits of n, 8 of the kind and 24 of the body's size.
    std::atomic<std::uint64_t> header;
    std::array<char, 248> body;
  };

  // Set by a reader that waits on the socket. A writer clears it, and sends kDoorbell there.
  alignas(128) std::atomic<std::uint32_t> reader_asleep;
  std::array<Slot, kSlots> slots;
  // A body that its slot cannot hold. The protocol has at most one of those unread.
  std::array<char, kMaxBodyBytes> long_body;
};

struct Memory {
  Queue to_daemon;
  Queue to_client;
};

// New, zeroed Memory, whose size nobody can change.
StatusOr<UniqueFd> CreateMemory();

struct Unmapper {
  void operator()(void* data) const;
  std::size_t size;
};
// Writable, and absent from a forked child.
StatusOr<std::unique_ptr<void, Unmapper>> MapShared(int descriptor, std::size_t size);

// A body is a row of fields: numbers as 8 bytes, and texts after their size, as such a number.
struct Message {
  // False unless the body is just these fields. Texts point into it.
  template <typename... Fields>
  bool Parse(Fields&... fields) const {
    std::string_view rest = body;
    return (Take(rest, fields) && ...) && rest.empty();
  }

  Kind kind;
  std::string_view body;

 private:
  static bool Take(std::string_view& rest, std::uint64_t& number);
  static bool Take(std::string_view& rest, std::string_view& text);
};

// One side of a ring. The other may write anything anywhere in it, at any time: this side reads
// each byte once, into memory of its own, and keeps its own count of messages. One thread may send
// while another receives.
class Endpoint {
 public:
  enum class Side : std::uint8_t { kClient, kDaemon };
  enum class Wakeup : std::uint8_t { kMessage, kNothing, kHangup };

  // `memory` and `socket` must outlive this.
  Endpoint(Memory& memory, Side side, int socket);

  template <typename... Fields>
  static constexpr bool Fits(const Fields&... fields) {
    return (SizeOf(fields) + ... + 0) <= kMaxBodyBytes;
  }

  // Shows a message, which must fit, to a reader that spins. One that sleeps needs Wake as well.
  template <typename... Fields>
  void Post(Kind kind, const Fields&... fields) {
    const std::size_t size = (SizeOf(fields) + ... + 0);
    Queue::Slot& slot = out_.slots[++sent_ % kSlots];
    [[maybe_unused]] char* next =
        size <= slot.body.size() ? slot.body.data() : out_.long_body.data();
    (Put(next, fields), ...);
    slot.header = (std::uint64_t{sent_} << 32) | (static_cast<std::uint64_t>(kind) << 24) | size;
  }
  // Wakes the other side if it sleeps. Never blocks.
  void Wake();

  bool HasMessage() const { return next_slot().header >> 32 == received_ + 1; }
  // Returns whether a message came within a moment.
  bool Spin() {
    return spinner_.Spin([this] { return HasMessage(); });
  }
  // Blocks until a message comes, the peer hangs up, a signal arrives or `timeout`, if any, passes.
  Wakeup Sleep(std::optional<std::chrono::milliseconds> timeout);
  // Call it after HasMessage. The body lasts until the next call.
  Message Receive();

 private:
  static constexpr std::size_t SizeOf(std::uint64_t number) { return sizeof number; }
  static constexpr std::size_t SizeOf(std::string_view text) { return SizeOf(0) + text.size(); }
  static void Put(char*& next, std::uint64_t number) {
    std::memcpy(next, &number, sizeof number);
    next += sizeof number;
  }
  static void Put(char*& next, std::string_view text) {
    Put(next, text.size());
    next += text.copy(next, text.size());
  }

  const Queue::Slot& next_slot() const { return in_.slots[(received_ + 1) % kSlots]; }

  Queue& in_;
  Queue& out_;
  const int socket_;
  std::uint32_t sent_ = 0;
  std::uint32_t received_ = 0;
  Spinner spinner_;
  std::array<char, kMaxBodyBytes> body_;
};

}  // namespace gpumemd::ring
