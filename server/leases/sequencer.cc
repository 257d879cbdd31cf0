#include "server/leases/sequencer.h"

#include <algorithm>

#include "common/status.h"

namespace gpumemd::server {

absl::StatusOr<Sequence> Sequence::Parse(std::string_view text) {
  Sequence sequence;
  bool valid = true;
  for (std::size_t start = 0; valid && start <= text.size();) {
    const std::string_view word = text.substr(start, text.find(' ', start) - start);
    start += word.size() + 1;
    const std::uint64_t number = ParseNumber(word).value_or(0);
    valid = number > 0;
    if (sequence.number == 0) {
      sequence.number = number;
    } else {
      valid = valid && number < sequence.number;
      sequence.awaited.push_back(number);
    }
  }
  if (!valid) {
    return Error(Reason::kInvalidArgument,
                 "the sequence {} is not a positive number followed by smaller ones", Quote(text));
  }
  std::ranges::sort(sequence.awaited);
  return sequence;
}

bool Sequence::Awaits(std::uint64_t earlier) const {
  return std::ranges::binary_search(awaited, earlier);
}

absl::StatusOr<std::unique_ptr<Sequencer::Execution>> Sequencer::Begin(const Sequence& sequence,
                                                                       std::string_view method,
                                                                       Interrupt interrupt) {
  const auto abandoned = [&sequence] {
    return Error(Reason::kAbandoned, "call {} was given up: a later one has arrived",
                 sequence.number);
  };
  std::unique_lock lock(mutex_);
  const std::vector<std::shared_ptr<Entry>> stopping = Advance(sequence);
  const auto found = open_.find(sequence.number);
  if (found == open_.end()) return abandoned();
  const std::shared_ptr<Entry> entry = found->second;
  if (!entry->method.empty() && entry->method != method) {
    return Error(Reason::kInvalidArgument, "sequence number {} was used for another kind of call",
                 sequence.number);
  }
  entry->method = method;

  if (!stopping.empty()) {
    lock.unlock();  // Stopping runs callbacks.
    for (const auto& other : stopping) other->abandon.request_stop();
    lock.lock();
  }
  RETURN_IF_ERROR(WaitUntil(execution_ended_, lock, interrupt, [&] {
    return !entry->running && std::ranges::none_of(stopping, &Entry::running);
  }));
  if (!open_.contains(sequence.number)) return abandoned();
  entry->running = true;
  return std::make_unique<Execution>(*this, entry);
}

std::vector<std::shared_ptr<Sequencer::Entry>> Sequencer::Advance(const Sequence& sequence) {
  const auto open = [this](std::uint64_t number) {
    if (number > highest_) open_.emplace(highest_ = number, std::make_shared<Entry>());
  };
  std::ranges::for_each(sequence.awaited, open);
  open(sequence.number);

  for (auto it = open_.begin(); it != open_.end() && it->first < sequence.number;) {
    if (sequence.Awaits(it->first)) {
      ++it;
      continue;
    }
    if (it->second->running) stopping_.push_back(std::move(it->second));
    it = open_.erase(it);
  }
  std::erase_if(stopping_, [](const auto& entry) { return !entry->running; });
  return stopping_;
}

Sequencer::Execution::~Execution() {
  const std::lock_guard lock(sequencer_.mutex_);
  entry_->running = false;
  sequencer_.execution_ended_.notify_all();
}

const std::optional<Sequencer::Outcome>& Sequencer::Execution::outcome() const {
  return entry_->outcome;
}

void Sequencer::Execution::Keep(Outcome outcome) { entry_->outcome = std::move(outcome); }

std::stop_token Sequencer::Execution::abandoned() const { return entry_->abandon.get_token(); }

}  // namespace gpumemd::server
