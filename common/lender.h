#pragma once

#include <future>
#include <memory>
#include <utility>

namespace gpumemd {

// Lends memory to code that releases it at an unknown time and on its own threads, as gRPC does
// even after the call or the server has ended. Thread-safe.
class Lender {
 public:
  using Loan = std::shared_ptr<const void>;

  Lender() {
    const auto returned = std::make_shared<std::promise<void>>();
    all_returned_ = returned->get_future();
    share_ = Loan(this, [returned](const void*) { returned->set_value(); });
  }
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  // Waits until every loan has been let go of, and its owner with it.
  ~Lender() {
    share_ = nullptr;
    all_returned_.wait();
  }

  // Makes a loan, never null, that keeps `owner` alive.
  Loan Lend(std::shared_ptr<const void> owner = nullptr) const {
    struct Held {
      Loan share;
      std::shared_ptr<const void> owner;  // Last, so that it goes first.
    };
    return std::make_shared<Held>(Held{share_, std::move(owner)});
  }

 private:
  std::future<void> all_returned_;
  Loan share_;  // Every loan has a copy.
};

}  // namespace gpumemd
