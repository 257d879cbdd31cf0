#include "server/persistence/bundle_store.h"

#include <filesystem>

#include "common/status.h"
#include "server/log/log.h"
#include "server/persistence/checksum.h"
#include "server/persistence/file_io.h"
#include "server/persistence/record.h"
#include "server/sync/parallel.h"

namespace gpumemd::server {
namespace {

// After a reboot each record must be read from the disk, which is fastest with many reads at once.
constexpr int kRecordReaders = 16;

std::string RecordNameOf(const std::string& stem) { return stem + std::string(kRecordSuffix); }

std::uint64_t BytesOnDisk(std::string_view contents) {
  return RoundUp(contents.size(), StateFolder::kDirectBytes);
}

std::string FollowedBy(const Bundle& bundle) {
  return bundle.info.follows ? bundle.info.source_path : "";
}

absl::StatusOr<Bundle> ToBundle(const RecordFile& file, const std::string& stem,
                                const Pools& pools) {
  if (StemOf(file.key) != stem) return Error(Reason::kBadFile, "it is the file of another name");
  ASSIGN_OR_RETURN(const Record record, Record::Decode(file.record));
  return record.ToBundle(file.key.name, pools);
}

}  // namespace

// The files of one stem, and what was read from them.
struct BundleStore::Found {
  std::string stem;
  bool has_record = false;
  std::vector<std::string> data_files;
  Entry entry;
  RecordFile file;
  Bundle bundle;
};

absl::StatusOr<std::unique_ptr<BundleStore>> BundleStore::Open(const StoreOptions& options) {
  ASSIGN_OR_RETURN(StateFolder folder, StateFolder::Open(options.state_dir));
  ASSIGN_OR_RETURN(const std::uint64_t capacity, folder.CapacityBytes());
  const std::uint64_t limit = options.limit.value_or(capacity > 0 ? capacity / 4 * 3 : UINT64_MAX);
  return std::unique_ptr<BundleStore>(new BundleStore(std::move(folder), limit));
}

absl::Status BundleStore::Restore(BundleTable& table, const Pools& pools) {
  ASSIGN_OR_RETURN(const std::vector<std::string> names, folder_.List());
  std::map<std::string, Found> by_stem;
  for (const std::string& name : names) {
    const std::string stem = name.substr(0, name.find('.'));
    if (name == RecordNameOf(stem) + ".tmp") folder_.Remove(name).IgnoreError();
    if (name == RecordNameOf(stem)) by_stem[stem].has_record = true;
    if (name.ends_with(kDataSuffix)) by_stem[stem].data_files.push_back(name);
  }
  std::vector<Found*> records;
  for (auto& [stem, found] : by_stem) {
    found.stem = stem;
    if (found.has_record) records.push_back(&found);
  }
  const auto read = [&](int, std::uint64_t index, Interrupt) {
    Found& found = *records[index];
    absl::Status& damage = found.entry.damage;
    damage = Annotate(ReadRecord(found, pools), folder_.PathOf(RecordNameOf(found.stem)));
    if (ReasonOf(damage) == Reason::kBadFile && RecoverRecord(found, pools).ok()) {
      Log(Level::kWarning, "{}; using the copy of it in its data file", MessageOf(damage));
      damage = absl::OkStatus();
    }
    return absl::OkStatus();
  };
  RETURN_IF_ERROR(InParallel(kRecordReaders, records.size(), read, Uninterrupted));
  // Files are about to be deleted according to the records, and a killed daemon's last change to
  // those may not be on the disk yet.
  RETURN_IF_ERROR(folder_.Sync());
  for (auto& [stem, found] : by_stem) Adopt(found, table);
  Log(Level::kInfo, "found {} bundle(s) in {}", records.size(), folder_.PathOf(""));
  return absl::OkStatus();
}

absl::Status BundleStore::ReadRecord(Found& found, const Pools& pools) const {
  ASSIGN_OR_RETURN(const std::string contents, folder_.Read(RecordNameOf(found.stem)));
  found.entry.record_bytes = BytesOnDisk(contents);
  found.entry.record_checksum = Checksum(AsBytes(contents));
  ASSIGN_OR_RETURN(found.file, RecordFile::Decode(contents));
  ASSIGN_OR_RETURN(found.bundle, ToBundle(found.file, found.stem, pools));
  found.file.record = {};
  return absl::OkStatus();
}

absl::Status BundleStore::RecoverRecord(Found& found, const Pools& pools) const {
  if (found.data_files.size() != 1) return Error(Reason::kBadFile, "its data file is not known");
  RecordFile file{.data_file = found.data_files.front()};
  ASSIGN_OR_RETURN(const UniqueFd data, folder_.OpenDirect(file.data_file));
  ASSIGN_OR_RETURN(DataIndex index, DataIndex::Read(data, "", file.data_size, file.data_checksum));
  file.key = std::move(index.key);
  file.record = std::move(index.record);
  found.file.key = file.key;
  ASSIGN_OR_RETURN(found.bundle, ToBundle(file, found.stem, pools));
  found.file = std::move(file);
  return absl::OkStatus();
}

void BundleStore::Adopt(Found& found, BundleTable& table) {
  Entry& entry = found.entry;
  const RecordFile& file = found.file;
  entry.key = StemOf(file.key) == found.stem ? file.key : Key{"", RecordNameOf(found.stem)};
  for (const std::string& name : found.data_files) {
    if (!entry.damage.ok()) {
      std::error_code error;
      const std::uint64_t size = std::filesystem::file_size(folder_.PathOf(name), error);
      entry.copies.push_back(Own(entry.key.tenant, name, error ? 0 : size));
    } else if (name != file.data_file) {
      folder_.Remove(name).IgnoreError();
    }
  }
  if (!found.has_record) return;
  accounts_.Adjust(entry.key.tenant, static_cast<std::int64_t>(entry.record_bytes));
  if (entry.damage.ok()) {
    if (!file.data_file.empty()) {
      const auto copy = Own(file.key.tenant, file.data_file, file.data_size);
      copy->checksum = file.data_checksum;
      found.bundle.disk = entry.copies.emplace_back(copy);
    }
    entry.locked = found.bundle.info.locked;
    entry.followed = FollowedBy(found.bundle);
    table.AdoptStored(file.key, std::move(found.bundle));
  } else {
    Log(Level::kError, "cannot restore {}: {}", Quote(entry.key.name), MessageOf(entry.damage));
  }
  const std::lock_guard lock(mutex_);
  entries_.emplace(found.stem, std::move(entry));
}

std::shared_ptr<DiskCopy> BundleStore::NewCopy(const Key& key) {
  return Own(key.tenant,
             fmt::format("{}.{:016x}{}", StemOf(key), SecretSource().Next64(), kDataSuffix), 0);
}

std::shared_ptr<DiskCopy> BundleStore::Own(const std::string& tenant, std::string file,
                                           std::uint64_t size) {
  accounts_.Adjust(tenant, static_cast<std::int64_t>(size));
  return {new DiskCopy{std::move(file), size}, [this, tenant](DiskCopy* pointer) {
            const std::unique_ptr<DiskCopy> copy(pointer);
            if (closed_) return;
            const absl::Status status = folder_.Remove(copy->file);
            if (!status.ok()) WriteLog(Level::kWarning, MessageOf(status));
            accounts_.Adjust(tenant, -static_cast<std::int64_t>(copy->size));
          }};
}

void BundleStore::MarkDamaged(const Key& key, const absl::Status& cause) {
  const std::lock_guard lock(mutex_);
  if (const auto entry = entries_.find(StemOf(key)); entry != entries_.end()) {
    entry->second.damage = cause;
  }
}

absl::Status BundleStore::DamageOf(const Key& key) const {
  const std::lock_guard lock(mutex_);
  const auto entry = entries_.find(StemOf(key));
  return entry == entries_.end() ? absl::OkStatus() : entry->second.damage;
}

std::vector<StrandedBundle> BundleStore::Damaged(const std::optional<std::string>& tenant,
                                                 std::size_t limit) const {
  std::vector<StrandedBundle> damaged;
  const std::lock_guard lock(mutex_);
  for (const auto& [stem, entry] : entries_) {
    if (!entry.damage.ok() && damaged.size() < limit && (!tenant || entry.key.tenant == *tenant)) {
      damaged.push_back({entry.key.tenant, entry.key.name, MessageOf(entry.damage)});
    }
  }
  return damaged;
}

bool BundleStore::Has(const Key& key) const {
  const std::lock_guard lock(mutex_);
  return entries_.contains(StemOf(key));
}

absl::StatusOr<bool> BundleStore::Write(const Key& key, const Bundle* bundle) {
  const std::string stem = StemOf(key);
  const bool is_stored = bundle != nullptr && NeedsRecord(stem, *bundle);
  if (!is_stored) {
    if (bundle != nullptr && DamageOf(key).ok()) {
      // The last version that was stored stays, as the one for after a reboot.
      RETURN_IF_ERROR(SetLockOfEarlier(stem, bundle->info.locked && !bundle->lock_is_declared));
    } else if (Has(key)) {
      RETURN_IF_ERROR(Commit(stem, {key}, {}));
    }
    return bundle == nullptr;
  }
  const Record record = Record::Of(*bundle);
  RecordFile file{key, record.Encode()};
  Entry next{.key = key, .locked = record.locked, .followed = FollowedBy(*bundle)};
  if (const auto& copy = bundle->disk) {
    file.data_file = copy->file;
    file.data_size = copy->size;
    file.data_checksum = copy->checksum;
    next.copies.push_back(copy);
  }
  RETURN_IF_ERROR(Commit(stem, std::move(next), file.Encode()));
  return true;
}

bool BundleStore::NeedsRecord(const std::string& stem, const Bundle& bundle) const {
  if (bundle.disk) return true;
  // A follower can catch up from any version, so the one on disk stays until a later one is
  // written.
  const std::lock_guard lock(mutex_);
  const auto earlier = entries_.find(stem);
  const bool goes_on = bundle.info.follows && earlier != entries_.end() &&
                       earlier->second.followed == bundle.info.source_path &&
                       earlier->second.damage.ok();
  return bundle.can_be_loaded_again() && !goes_on;
}

absl::Status BundleStore::SetLockOfEarlier(const std::string& stem, bool locked) {
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(stem);
  if (found == entries_.end() || found->second.locked == locked) return absl::OkStatus();
  Entry next = found->second;
  lock.unlock();
  ASSIGN_OR_RETURN(const std::string contents, folder_.Read(RecordNameOf(stem)));
  ASSIGN_OR_RETURN(RecordFile file, RecordFile::Decode(contents));
  ASSIGN_OR_RETURN(Record record, Record::Decode(file.record));
  next.locked = record.locked = locked;
  file.record = record.Encode();
  return Commit(stem, std::move(next), file.Encode());
}

absl::Status BundleStore::Commit(const std::string& stem, Entry next, std::string_view contents) {
  next.record_bytes = BytesOnDisk(contents);
  next.record_checksum = Checksum(AsBytes(contents));
  std::unique_lock lock(mutex_);
  const auto found = entries_.find(stem);
  const Entry old = found == entries_.end() ? Entry() : found->second;
  lock.unlock();
  // Most changes, such as a wake, leave the record as it is.
  if (!contents.empty() && old.record_checksum == next.record_checksum && old.damage.ok()) {
    return absl::OkStatus();
  }
  const auto bytes = static_cast<std::int64_t>(next.record_bytes);
  // A name that exists can always be changed, as by an unlock.
  if (old.record_bytes == 0 && bytes > 0) {
    RETURN_IF_ERROR(accounts_.ExpectRoom(next.key.tenant, bytes));
  }
  const std::string name = RecordNameOf(stem);
  RETURN_IF_ERROR(contents.empty() ? folder_.Remove(name) : folder_.Replace(name, contents));
  accounts_.Adjust(next.key.tenant, bytes);
  accounts_.Adjust(old.key.tenant, -static_cast<std::int64_t>(old.record_bytes));

  absl::Status synced = folder_.Sync();
  if (!synced.ok()) {  // After a loss of power, the record may be either.
    next.copies.insert(next.copies.end(), old.copies.begin(), old.copies.end());
    next.record_checksum = 0;
  }
  lock.lock();
  if (contents.empty() && synced.ok()) {
    entries_.erase(stem);
  } else {
    entries_[stem] = std::move(next);
  }
  lock.unlock();
  return synced;
}

}  // namespace gpumemd::server
