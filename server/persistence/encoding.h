// How stored structures become bytes. An integer or an enumerator is 8 bytes, little-endian; a
// string or a list is its length and then its elements; a structure is its fields, which its static
// member `Fields(io, structure)` gives to `io` in order, for writing and reading alike.

#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <ranges>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

namespace gpumemd::server {

static_assert(std::endian::native == std::endian::little);

class Encoder {
 public:
  explicit Encoder(std::string_view magic) : bytes_(magic) {}

  void operator()(const auto&... values) { (Write(values), ...); }
  std::string Take() { return std::move(bytes_); }

 private:
  template <typename T>
  void Write(const T& value) {
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const auto word = std::bit_cast<std::array<char, 8>>(static_cast<std::uint64_t>(value));
      bytes_.append(word.data(), word.size());
    } else if constexpr (std::is_same_v<T, std::string>) {
      Write(value.size());
      bytes_ += value;
    } else if constexpr (std::ranges::range<T>) {
      Write(value.size());
      for (const auto& element : value) Write(element);
    } else if constexpr (requires { value.second; }) {
      (*this)(value.first, value.second);
    } else {
      T::Fields(*this, value);
    }
  }

  std::string bytes_;
};

// Once the bytes have run out, all that it reads is zero or empty.
class Decoder {
 public:
  explicit Decoder(std::string_view bytes) : rest_(bytes) {}

  // Passes over `magic`. False if that is not what comes next.
  bool Skip(std::string_view magic) { return Take(magic.size()) == magic; }
  void operator()(auto&... values) { (Read(values), ...); }
  bool ended_exactly() const { return !overrun_ && rest_.empty(); }

 private:
  std::string_view Take(std::uint64_t size) {
    overrun_ |= size > rest_.size();
    if (overrun_) return "";
    return std::exchange(rest_, rest_.substr(size)).substr(0, size);
  }

  template <typename T>
  void Read(T& value) {
    std::uint64_t word = 0;
    if constexpr (std::is_integral_v<T> || std::is_enum_v<T>) {
      const std::string_view bytes = Take(sizeof word);
      std::memcpy(&word, bytes.data(), bytes.size());
      value = static_cast<T>(word);
    } else if constexpr (std::is_same_v<T, std::string>) {
      Read(word);
      value = Take(word);
    } else if constexpr (std::ranges::range<T>) {
      for (Read(word); word > 0 && !overrun_; --word) Read(value.emplace_back());
    } else if constexpr (requires { value.second; }) {
      (*this)(value.first, value.second);
    } else {
      T::Fields(*this, value);
    }
  }

  std::string_view rest_;
  bool overrun_ = false;
};

}  // namespace gpumemd::server
