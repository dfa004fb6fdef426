#include "runtime/kernel_cache.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <csignal>
#include <fstream>
#include <functional>
#include <iterator>
#include <vector>

#include "cpp/runtime_test_support.h"

namespace chanwise {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Optional;
using testing::SizeIs;

/// Holds every byte value, line breaks and nulls among them.
std::string binary(std::size_t size, std::size_t seed = 0) {
  std::string bytes(size, '\0');
  for (std::size_t i = 0; i < size; ++i) bytes[i] = static_cast<char>(i + seed);
  return bytes;
}

std::string read(const fs::path& path) {
  std::ifstream file(path, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

void write(const fs::path& path, const std::string& bytes) { std::ofstream(path, std::ios::binary) << bytes; }

/// The child's wait status is 0 if `body` returns true.
pid_t start_process(const std::function<bool()>& body) {
  const pid_t child = fork();
  if (child == 0) _exit(body() ? 0 : 1);
  return child;
}

int wait_for(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

/// A write past this size fails, and kills the process unless it ignores SIGXFSZ.
void limit_file_size(rlim_t bytes) {
  const rlimit no_core_dump{};
  const rlimit size{.rlim_cur = bytes, .rlim_max = bytes};
  setrlimit(RLIMIT_CORE, &no_core_dump);
  setrlimit(RLIMIT_FSIZE, &size);
}

class KernelCacheTest : public testing::Test {
 protected:
  [[nodiscard]] std::vector<fs::path> files() const { return {fs::directory_iterator(entries), {}}; }

  /// File times are too coarse to order what a test does within a millisecond.
  void let_an_hour_pass() const {
    for (const fs::path& file : files()) fs::last_write_time(file, fs::last_write_time(file) - 1h);
  }

  ScratchFolder scratch;
  fs::path folder = scratch.path() / "not" / "yet";
  fs::path entries = folder / "kernels";
  KernelCache cache{folder};
};

TEST_F(KernelCacheTest, FindsWhatAnotherInstanceStored) {
  cache.store("a", binary(1000));
  cache.store("b", binary(1000, 1));
  const KernelCache other(folder);
  EXPECT_THAT(other.find("a"), Optional(binary(1000)));
  EXPECT_THAT(other.find("b"), Optional(binary(1000, 1)));
  EXPECT_FALSE(other.find("c"));
}

TEST_F(KernelCacheTest, LookingCreatesNothing) {
  EXPECT_FALSE(cache.find("a"));
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

// Folders outlive releases, so a change of format must be deliberate. The checksum is 128-bit FNV-1a of "a".
TEST_F(KernelCacheTest, WritesTheDocumentedFormat) {
  cache.store("key", "a");
  const fs::path file = files().at(0);
  EXPECT_EQ(read(file), "chanwise-kernel 1 " + file.filename().string() + " 1 d228cb696f1a8caf78912b704e4a8964\na");
}

TEST_F(KernelCacheTest, AnyTruncatedOrAlteredEntryIsAMiss) {
  cache.store("a", binary(64));
  const fs::path file = files().at(0);
  const std::string entry = read(file);
  for (std::size_t at = 0; at < entry.size(); ++at) {
    write(file, entry.substr(0, at));
    EXPECT_FALSE(cache.find("a")) << "cut to " << at << " bytes";
    std::string altered = entry;
    altered[at] ^= 1;
    write(file, altered);
    EXPECT_FALSE(cache.find("a")) << "byte " << at << " altered";
  }
  write(file, entry + '\0');
  EXPECT_FALSE(cache.find("a"));

  cache.store("a", binary(64));
  EXPECT_THAT(cache.find("a"), Optional(binary(64)));
}

TEST_F(KernelCacheTest, AnEntryUnderAnotherKeysNameIsAMiss) {
  cache.store("a", binary(64));
  cache.store("b", binary(64, 1));
  const std::vector<fs::path> both = files();
  const std::string first = read(both.at(0));
  write(both.at(0), read(both.at(1)));
  write(both.at(1), first);
  EXPECT_FALSE(cache.find("a"));
  EXPECT_FALSE(cache.find("b"));
}

TEST_F(KernelCacheTest, WarnsOnceIfTheFolderCannotBeMade) {
  write(scratch.path() / "not", "a folder");
  EXPECT_THAT(stderr_of([&] { cache.store("a", "1"); }), HasSubstr("Set CHANWISE_CACHE_DIR to a writable folder"));
  EXPECT_THAT(stderr_of([&] { cache.store("b", "2"); }), IsEmpty());
  EXPECT_FALSE(cache.find("a"));
}

TEST_F(KernelCacheTest, KeepsNothingWithoutAFolder) {
  const auto works = [&] {
    fs::current_path(scratch.path());
    KernelCache homeless({});
    return stderr_of([&] { homeless.store("a", "1"); }).find("HOME") != std::string::npos && !homeless.find("a");
  };
  EXPECT_EQ(wait_for(start_process(works)), 0);
  EXPECT_TRUE(fs::is_empty(scratch.path()));
}

TEST_F(KernelCacheTest, ReadsAPrefilledFolderThatItCannotWrite) {
  cache.store("a", binary(64));
  const auto read_only = static_cast<fs::perms>(0555);
  for (const fs::path& path : {files().at(0), entries, folder, folder.parent_path(), scratch.path()}) {
    fs::permissions(path, read_only);
  }
  const auto works = [&] {
    constexpr uid_t nobody = 65534;  // Permissions do not bind root.
    if (geteuid() == 0 && setuid(nobody) != 0) return false;
    cache.store("b", binary(64));
    return cache.find("a") == binary(64) && !cache.find("b");
  };
  EXPECT_THAT(stderr_of([&] { EXPECT_EQ(wait_for(start_process(works)), 0); }), HasSubstr("Permission denied"));

  for (const fs::path& path : {entries, folder, folder.parent_path(), scratch.path()}) {
    fs::permissions(path, fs::perms::owner_all);
  }
}

TEST_F(KernelCacheTest, AFullDiskLeavesNoFile) {
  const auto works = [&] {
    std::signal(SIGXFSZ, SIG_IGN);
    limit_file_size(1000);
    cache.store("a", binary(2000));
    return !cache.find("a");
  };
  EXPECT_THAT(stderr_of([&] { EXPECT_EQ(wait_for(start_process(works)), 0); }), HasSubstr("cannot store"));
  EXPECT_THAT(files(), IsEmpty());
}

TEST_F(KernelCacheTest, AKilledWriterHarmsNoEntryAndItsLeftoverAgesOut) {
  cache.store("a", binary(2000));
  const int status = wait_for(start_process([&] {
    std::signal(SIGXFSZ, SIG_DFL);
    limit_file_size(1000);
    cache.store("a", binary(2000, 1));
    return true;
  }));
  ASSERT_TRUE(WIFSIGNALED(status));
  ASSERT_THAT(files(), SizeIs(2));

  let_an_hour_pass();
  KernelCache small(folder, 2500);
  EXPECT_THAT(small.find("a"), Optional(binary(2000)));
  small.store("b", "1");
  EXPECT_THAT(files(), SizeIs(2));
  EXPECT_TRUE(small.find("a") && small.find("b"));
}

TEST_F(KernelCacheTest, ManyProcessesStartColdAtOnce) {
  constexpr std::size_t keys = 8;
  const auto works = [&] {
    bool correct = true;
    for (std::size_t i = 0; i < keys; ++i) {
      const std::string key = std::to_string(i);
      const std::string expected = binary(50'000, i);
      correct &= cache.find(key).value_or(expected) == expected;
      cache.store(key, expected);
      correct &= cache.find(key) == expected;  // even while others are replacing it
    }
    return correct;
  };
  std::vector<pid_t> children(16);
  std::ranges::generate(children, [&] { return start_process(works); });
  for (const pid_t child : children) EXPECT_EQ(wait_for(child), 0);
  EXPECT_THAT(files(), SizeIs(keys));
}

TEST_F(KernelCacheTest, DropsTheLeastRecentlyUsedAndOnlyItsOwnFiles) {
  KernelCache three_entries(folder, 3500);
  for (const char* key : {"a", "b", "c"}) {
    three_entries.store(key, binary(1000));
    let_an_hour_pass();
  }
  write(entries / "notes.txt", binary(5000));
  ASSERT_TRUE(three_entries.find("a"));
  three_entries.store("d", binary(1000));

  EXPECT_FALSE(three_entries.find("b"));
  for (const char* key : {"a", "c", "d"}) EXPECT_TRUE(three_entries.find(key)) << key;
  EXPECT_TRUE(fs::exists(entries / "notes.txt"));
}

TEST_F(KernelCacheTest, StaysWithinASixteenthOfItsLimit) {
  constexpr std::uintmax_t limit = 16'000;
  KernelCache small(folder, limit);
  for (int i = 0; i < 100; ++i) {
    small.store(std::to_string(i), binary(200));
    std::uintmax_t total = 0;
    for (const fs::path& file : files()) total += fs::file_size(file);
    ASSERT_LE(total, limit + limit / 16) << "after entry " << i;
  }
}

TEST(CacheFolder, FollowsTheEnvironment) {
  const ScopedVariable own("CHANWISE_CACHE_DIR", "/scratch");
  const ScopedVariable xdg("XDG_CACHE_HOME", "/xdg");
  const ScopedVariable home("HOME", "/home/ada");
  EXPECT_EQ(cache_folder(), "/scratch");
  own.set("");
  EXPECT_EQ(cache_folder(), "/xdg/chanwise");
  xdg.set("relative");
  EXPECT_EQ(cache_folder(), "/home/ada/.cache/chanwise");
  home.set(std::nullopt);
  EXPECT_EQ(cache_folder(), "");
}

}  // namespace
}  // namespace chanwise
