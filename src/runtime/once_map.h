// A table of values that are costly to make, and are then kept.
#pragma once

#include <map>
#include <mutex>
#include <optional>

namespace chanwise {

template <class Key, class Value>
class OnceMap {
 public:
  /// The value for `key`, from `make()` if there is none yet. Meanwhile only threads that want the same key wait.
  /// If `make` throws, the next caller tries again.
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    Entry& entry = find_or_add(key);
    const std::scoped_lock lock(entry.mutex);
    if (!entry.value) entry.value.emplace(make());
    return *entry.value;
  }

  /// Whether nobody has asked for the key or announced it before.
  bool announce(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return entries_.try_emplace(key).second;
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Value> value;
  };

  Entry& find_or_add(const Key& key) {
    const std::scoped_lock lock(mutex_);
    return entries_[key];
  }

  std::mutex mutex_;
  std::map<Key, Entry> entries_;
};

}  // namespace chanwise
