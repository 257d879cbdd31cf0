// The C++ client, as tests/python/test_scenarios.py drives it. client.py is its twin.
//
// Each line of input is a command. The answer is "ok", perhaps with a result, or an error's reason.

#include "gpumemd/client.h"

#include <poll.h>
#include <unistd.h>

#include <atomic>
#include <iostream>
#include <thread>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/status.h"

namespace gpumemd {
namespace {

using Answer = absl::StatusOr<std::string>;

class Scenario {
 public:
  Answer Run(const std::string& line) {
    words_ = absl::StrSplit(line, ' ');
    const std::string& verb = words_[0];
    if (verb == "connect") {
      const ClientOptions options = {
          .timeout = Time(2), .reconnect_timeout = Time(3), .ttl = Time(4)};
      ASSIGN_OR_RETURN(client_, Client::Connect(words_[1], options));
      return "";
    }
    const Client& client = client_.value();
    if (verb == "make") return Make(client);
    if (verb == "read") return Hex(At(1));
    if (verb == "release") return Done(At(1).buffer.Release());
    if (verb == "copy") return Done(At(1).CopyFrom(At(2)));
    if (verb == "slice") return Keep(At(2).Slice(Number(3), {Bound(4), Bound(5), Number(6)}));
    if (verb == "select") return Keep(At(2).Select(Number(3), Number(4)));
    if (verb == "permute") return Keep(At(2).Permute(Numbers<int>(3)));
    if (verb == "shard") return Shard();
    if (verb == "publish") return Done(client.Publish(words_[1], {{"t", At(2)}}).status());
    if (verb == "load") return Done(client.Load(words_[1], words_[2]).status());
    if (verb == "unpublish") return Done(client.Unpublish(words_[1]).status());
    if (verb == "open") {
      ASSIGN_OR_RETURN(const Bundle bundle, client.Open(words_[2]));
      return Keep(bundle.Find("t"));
    }
    if (verb == "list") {
      ASSIGN_OR_RETURN(const std::vector<BundleInfo> bundles, client.List());
      return absl::StrJoin(bundles, " ", [](auto* out, auto& each) { *out += each.name; });
    }
    if (verb == "claim") return Done(client.Claim(words_[1], {Time(2)}).status());
    if (verb == "wait") return Done(client.WaitForVersion(words_[1], kAbsent, {Time(2)}).status());
    if (verb == "follow") return Follow(client);
    if (verb == "join") {
      followers_.clear();
      return absl::StrCat(arrived_.load());
    }
    if (verb == "fork") return Fork();
    if (verb == "synchronize") return Done(client.Synchronize());
    if (verb == "reconnect") return Done(client.Reconnect());
    if (verb == "close") return Done(client.Close());
    return absl::UnimplementedError(verb);
  }

 private:
  int Number(std::size_t index) const { return std::stoi(words_.at(index)); }
  std::chrono::milliseconds Time(std::size_t index) const {
    return std::chrono::milliseconds(Number(index));
  }
  std::optional<std::int64_t> Bound(std::size_t index) const {
    return words_.at(index) == "None" ? std::nullopt : std::optional(Number(index));
  }
  template <typename T>
  std::vector<T> Numbers(std::size_t index) const {
    std::vector<T> numbers;
    for (; index < words_.size(); ++index) numbers.push_back(Number(index));
    return numbers;
  }
  const Tensor& At(std::size_t index) const { return tensors_.at(words_.at(index)); }

  static Answer Done(const absl::Status& status) { return status.ok() ? Answer("") : status; }

  static Answer Hex(const Tensor& tensor) {
    ASSIGN_OR_RETURN(const std::vector<std::byte> bytes, tensor.Download());
    return absl::BytesToHexString({reinterpret_cast<const char*>(bytes.data()), bytes.size()});
  }

  Answer Keep(absl::StatusOr<Tensor> tensor) {
    RETURN_IF_ERROR(tensor);
    tensors_.insert_or_assign(words_[1], *tensor);
    return absl::StrJoin(tensor->layout.shape(), " ");
  }

  Answer Make(const Client& client) {
    ASSIGN_OR_RETURN(const Tensor tensor,
                     Tensor::Allocate(client, Dtype::kU8, Numbers<std::int64_t>(2)));
    std::vector<std::byte> data(tensor.layout.size_bytes());
    for (std::size_t i = 0; i < data.size(); ++i) data[i] = static_cast<std::byte>(i % 251);
    RETURN_IF_ERROR(tensor.Upload(data));
    return Keep(tensor);
  }

  Answer Shard() const {
    const std::vector<std::string> devices(Number(3), "cpu");
    ASSIGN_OR_RETURN(const ShardedTensor sharded, At(1).Shard(Number(2), devices));
    std::vector<std::string> shards;
    for (const Tensor& shard : sharded.shards()) {
      ASSIGN_OR_RETURN(shards.emplace_back(), Hex(shard));
    }
    return absl::StrJoin(shards, ",");
  }

  Answer Follow(const Client& client) {
    for (int i = 0; i < Number(2); ++i) {
      followers_.emplace_back(
          [this, client, name = words_[1]] { arrived_ += client.WaitForVersion(name).ok(); });
    }
    return "";
  }

  // The child ends when the test closes its input.
  static Answer Fork() {
    const pid_t child = ::fork();
    if (child != 0) return absl::StrCat(child);
    pollfd hangup{.fd = STDIN_FILENO};
    ::poll(&hangup, 1, -1);
    ::_exit(0);
  }

  std::vector<std::string> words_;
  std::optional<Client> client_;
  std::map<std::string, Tensor> tensors_;
  std::atomic<int> arrived_ = 0;
  std::vector<std::jthread> followers_;
};

}  // namespace
}  // namespace gpumemd

// NOLINTNEXTLINE(bugprone-exception-escape): a malformed command should end it.
int main() {
  gpumemd::Scenario scenario;
  for (std::string line; std::getline(std::cin, line);) {
    const gpumemd::Answer answer = scenario.Run(line);
    if (answer.ok()) {
      std::cout << "ok " << *answer;
    } else {
      std::cerr << line << ": " << answer.status() << '\n';
      std::cout << gpumemd::ReasonName(gpumemd::ReasonOf(answer.status()));
    }
    std::cout << '\n' << std::flush;
  }
}
