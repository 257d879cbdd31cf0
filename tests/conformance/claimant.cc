#include "tests/conformance/claimant.h"

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <stdexcept>

#include "gpumemd/client.h"

namespace gpumemd {

int Claimant::Main(const char* address, const char* name) {
  const Client client = Client::Connect(address).value();
  const Claim claim = client.Claim(name).value();
  if (!claim.granted()) return 1;
  const Buffer half_built = client.Allocate(4096).value();
  return std::raise(SIGSTOP);
}

Claimant::Claimant(const std::string& address, const std::string& name) : pid_(::fork()) {
  if (pid_ == 0) {
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    ::execl("/proc/self/exe", "claimant", kFlag, address.c_str(), name.c_str(), nullptr);
    ::_exit(127);
  }
  int status = 0;
  if (pid_ < 0 || ::waitpid(pid_, &status, WUNTRACED) != pid_ || !WIFSTOPPED(status)) {
    throw std::runtime_error("the claimant did not get its turn");
  }
}

Claimant::~Claimant() {
  ::kill(pid_, SIGKILL);
  ::waitpid(pid_, nullptr, 0);
}

}  // namespace gpumemd
