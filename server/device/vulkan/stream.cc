#include "server/device/vulkan/stream.h"

#include <algorithm>
#include <deque>

#include "common/base/vulkan_segments.h"
#include "common/status.h"
#include "server/device/vulkan/block.h"
#include "server/device/vulkan/windows.h"

namespace gpumemd::server::vulkan {
namespace {

// A submission costs more than a small command, so these gather until an event is recorded.
constexpr std::uint64_t kMostGatheredBytes = kMiB;
constexpr int kMostGatheredCommands = 128;
// Beyond this, a stream waits for the device. Only a copy in very many parts gets so far.
constexpr std::size_t kMostSubmissions = 1024;
// Keeps one dispatch on a small GPU well below the time after which Linux resets that.
constexpr std::int64_t kMostStridedWords = std::int64_t{1} << 27;
// From this size, a shader fills and copies on the device. NVIDIA's own commands have a half and a
// fifth of that speed.
constexpr std::int64_t kLeastShaderBytes = 256 * kKiB;

Windows WindowsOf(const VkPhysicalDeviceLimits& limits) {
  constexpr std::uint64_t kAlignment = 256;  // The most that a driver may ask for.
  return {kAlignment, limits.maxStorageBufferRange / kAlignment * kAlignment, kVulkanSegmentBytes};
}

struct Window {
  std::uint64_t begin;  // In its block.
  VkDescriptorBufferInfo binding;
};

VkDeviceSize InSegment(BlockAddress address) { return address.offset % kVulkanSegmentBytes; }

std::uint32_t RepeatInWord(std::uint32_t value, int width) {
  if (width == 1) return (value & 0xFF) * 0x01010101;
  return width == 2 ? (value & 0xFFFF) * 0x00010001 : value;
}

class SubmissionEvent final : public Event {
 public:
  SubmissionEvent(std::shared_ptr<Queues> queues, Queues::Point point)
      : queues_(std::move(queues)), point_(point) {}

  absl::StatusOr<bool> Done() override { return queues_->Finished(point_); }

 private:
  const std::shared_ptr<Queues> queues_;
  const Queues::Point point_;
};

// The memory of an export is never released to VK_QUEUE_FAMILY_EXTERNAL, nor acquired from there:
// clients use it while the daemon does. For a buffer, drivers do no more at such a barrier than at
// the ends of each submission.
class CommandStream final : public Stream {
 public:
  explicit CommandStream(std::shared_ptr<Queues> queues)
      : queues_(std::move(queues)),
        windows_(WindowsOf(queues_->context()->gpu().properties.limits)) {}

  absl::Status Memset(BlockAddress to, std::uint64_t size, std::uint32_t value,
                      int width) override {
    const std::uint32_t pattern = RepeatInWord(value, width);
    return InParts({to, to, static_cast<std::int64_t>(size), {}},
                   [&](const StridedCopy& part) { return Fill(part.to(), part.bytes(), pattern); });
  }

  absl::Status Copy(BlockAddress to, BlockAddress from, std::uint64_t size) override {
    return InParts({to, from, static_cast<std::int64_t>(size), {}},
                   [this](const StridedCopy& part) { return CopyPart(part); });
  }

  absl::Status CopyStrided(const StridedCopy& copy) override {
    if (copy.contiguous()) return Copy(copy.to(), copy.from(), copy.bytes());
    RETURN_IF_ERROR(DrainIfRefused(windows_.ExpectFewParts(copy)));
    return InParts(copy, [this](const StridedCopy& part) {
      return part.Split(kMostStridedWords * part.word_bytes(), StridedCopy::OutermostInDestination,
                        [this](const StridedCopy& piece) { return CopyPart(piece); });
    });
  }

  absl::StatusOr<std::shared_ptr<Event>> Record() override {
    RETURN_IF_ERROR(std::exchange(dropped_, {}));
    RETURN_IF_ERROR(StopIfFailed(commands_ ? Submit() : queues_->context()->status()));
    return std::make_shared<SubmissionEvent>(queues_, last());
  }

 private:
  Queues::Point last() const {
    return submissions_.empty() ? Queues::Point() : submissions_.back();
  }

  absl::Status InParts(const StridedCopy& copy, StridedCopy::Visitor visit) {
    if (copy.bytes() == 0 || !dropped_.ok()) return dropped_;
    const bool has_gathered = commands_ != nullptr;
    absl::Status status = StopIfFailed(windows_.Cut(copy, visit));
    if (has_gathered) dropped_ = status;
    return status;
  }

  // These two take what fits a window.
  absl::Status Fill(BlockAddress to, std::uint64_t size, std::uint32_t pattern) {
    ASSIGN_OR_RETURN(const Window window, WindowOver(*to.block, {to.offset, to.offset + size}));
    const bool shader_is_faster =
        size >= kLeastShaderBytes && !queues_->context()->gpu().is_software();
    return Add(size, [&](Commands& commands) {
      if ((to.offset | size) % 4 == 0 && !shader_is_faster) {
        commands.Fill(window.binding.buffer, InSegment(to), size, pattern);
      } else {
        commands.Run(Dispatch::ForFill(to.offset - window.begin, size, pattern), window.binding,
                     window.binding);
      }
    });
  }

  absl::Status CopyPart(const StridedCopy& part) {
    ASSIGN_OR_RETURN(const Window to,
                     WindowOver(*part.to().block, Span::Of(part.to(), part.axes(), &Axis::to)));
    ASSIGN_OR_RETURN(
        const Window from,
        WindowOver(*part.from().block, Span::Of(part.from(), part.axes(), &Axis::from)));
    const bool crosses_bus = part.to().block->on_host() || part.from().block->on_host();
    return Add(part.bytes(), [&](Commands& commands) {
      if (part.to().block->on_host()) commands.ShowToHost();
      if (part.contiguous() && (crosses_bus || part.bytes() < kLeastShaderBytes)) {
        commands.Copy(to.binding.buffer, from.binding.buffer,
                      {InSegment(part.from()), InSegment(part.to()),
                       static_cast<VkDeviceSize>(part.bytes())});
      } else {
        commands.Run(Dispatch::ForCopy(part, to.begin, from.begin), to.binding, from.binding);
      }
    });
  }

  // The window ends on a multiple of 16 bytes, as shaders access whole words.
  absl::StatusOr<Window> WindowOver(Block& block, Span span) const {
    std::span<const Segment> segments;
    if (block.on_host()) {
      ASSIGN_OR_RETURN(segments, static_cast<PinnedBlock&>(block).SegmentsIn(queues_->context()));
    } else {
      segments = static_cast<DeviceBlock&>(block).segments();
    }
    const std::uint64_t begin = windows_.At(span.begin).begin;
    return Window{begin,
                  {segments[begin / kVulkanSegmentBytes].buffer(), begin % kVulkanSegmentBytes,
                   RoundUp(span.end, 16) - begin}};
  }

  // Records a command that moves `bytes`.
  absl::Status Add(std::uint64_t bytes, absl::FunctionRef<void(Commands&)> record) {
    if (!commands_) {
      ASSIGN_OR_RETURN(commands_, queues_->Begin(last()));
      gathered_bytes_ = gathered_commands_ = 0;
    }
    record(*commands_);
    gathered_bytes_ += bytes;
    ++gathered_commands_;
    const bool is_full =
        gathered_bytes_ >= kMostGatheredBytes || gathered_commands_ >= kMostGatheredCommands;
    return is_full ? Submit() : absl::OkStatus();
  }

  absl::Status Submit() {
    ASSIGN_OR_RETURN(const Queues::Point point, queues_->Submit(std::move(commands_)));
    submissions_.push_back(point);
    if (submissions_.size() > kMostSubmissions) RETURN_IF_ERROR(AwaitPoint(submissions_.front()));
    while (submissions_.size() > 1 && queues_->KnownFinished(submissions_.front())) {
      submissions_.pop_front();
    }
    return absl::OkStatus();
  }

  absl::Status AwaitPoint(Queues::Point point) const {
    SubmissionEvent event(queues_, point);
    return Await(event);
  }

  // Callers free memory once they learn of a failure, so the stream must be idle by then.
  // DrainIfRefused is for a copy of which nothing was recorded, and runs the commands that have
  // gathered. StopIfFailed is for a failure that may have spoilt them, and drops them.
  absl::Status DrainIfRefused(absl::Status refusal) {
    if (!refusal.ok()) dropped_ = Drain(*this);
    return refusal;
  }
  absl::Status StopIfFailed(absl::Status status) {
    if (status.ok()) return status;
    commands_ = nullptr;
    AwaitPoint(last()).IgnoreError();
    return status;
  }

  const std::shared_ptr<Queues> queues_;
  const Windows windows_;

  std::unique_ptr<Commands> commands_;  // Those that have gathered, if any.
  std::uint64_t gathered_bytes_ = 0;
  int gathered_commands_ = 0;
  // A failure that took the commands of earlier calls with it. Nothing runs until the next event
  // has reported it.
  absl::Status dropped_;
  std::deque<Queues::Point> submissions_;  // The last, and those that may be running.
};

}  // namespace

std::unique_ptr<Stream> MakeStream(std::shared_ptr<Queues> queues) {
  return std::make_unique<CommandStream>(std::move(queues));
}

}  // namespace gpumemd::server::vulkan
