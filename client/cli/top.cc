// The top command.

#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <iostream>
#include <thread>

#include "client/cli/commands.h"
#include "client/cli/snapshot.h"
#include "client/cli/tables.h"
#include "common/status.h"

namespace gpumemd::cli {
namespace {

// Replaces the screen in one write, and leaves the terminal in its usual modes.
void Draw(const Lines& title, const Snapshot& now, const Snapshot* before) {
  winsize size{};
  const bool known =
      ::ioctl(STDOUT_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_row > title.size() + 1;
  const std::size_t room = (known ? size.ws_row : 24) - title.size() - 1;
  Lines lines;
  for (std::size_t most = room; most > 0; most = most * 3 / 4) {
    lines = FormatSnapshot(now, before, most);
    if (lines.size() <= room) break;
  }
  lines.resize(std::min(lines.size(), room));
  lines.insert(lines.begin(), title.begin(), title.end());
  // Home, and no wrapping; each line erases its rest, and the last the rest of the screen.
  std::string screen = "\x1b[H\x1b[?7l";
  for (const std::string& line : lines) screen += line + "\x1b[K\n";
  std::cout << screen + "\x1b[J\x1b[?7h";
}

}  // namespace

absl::Status Top(const Context& context, const TopArguments& arguments) {
  const bool on_terminal = ::isatty(STDOUT_FILENO) != 0;
  const std::uint64_t count = arguments.count.value_or(on_terminal ? UINT64_MAX : 1);
  std::optional<Snapshot> last;
  for (std::uint64_t frame = 0; frame < count && std::cout.flush(); ++frame) {
    if (last) std::this_thread::sleep_until(last->time + arguments.interval);
    ASSIGN_OR_RETURN(Snapshot now, TakeSnapshot(context));
    const Snapshot* before = last ? &*last : nullptr;
    const Lines title = {Printable(fmt::format("gpumemd at {}: {}", context.client.address(),
                                               FormatCounts(now.usage))),
                         "Keeper: " + DescribeKeeper(now.usage)};
    if (context.json) {
      std::cout << FormatJson(SnapshotToJson(context, now), -1) << '\n';
    } else if (on_terminal) {
      Draw(title, now, before);
    } else {
      if (last) PrintLine("");
      PrintLines(title);
      PrintLines(FormatSnapshot(now, before));
    }
    last = std::move(now);
  }
  return absl::OkStatus();
}

}  // namespace gpumemd::cli
