// A bounded, thread-safe map that forgets the entry least recently used.
#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

namespace chanwise {

template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}

  /// The value for `key`, from `make()` if there is none. `make` runs unlocked, so that a slow one holds up no other
  /// key; of two threads that race for one key, both get the first one's value.
  Value get(const Key& key, auto make) {
    std::unique_lock lock(mutex_);
    auto entry = entries_.find(key);
    if (entry == entries_.end()) {
      lock.unlock();
      Value value = make();
      lock.lock();
      entry = insert(key, std::move(value));
    }
    by_use_.splice(by_use_.begin(), by_use_, entry->second.use);
    return entry->second.value;
  }

  /// The least recently used first.
  std::vector<Key> keys() {
    const std::scoped_lock lock(mutex_);
    std::vector<Key> keys;
    for (auto key = by_use_.rbegin(); key != by_use_.rend(); ++key) keys.push_back(**key);
    return keys;
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator use;
  };

  auto insert(const Key& key, Value value) {
    const auto [entry, added] = entries_.try_emplace(key, Entry{.value = std::move(value)});
    if (added) entry->second.use = by_use_.insert(by_use_.begin(), &entry->first);
    if (entries_.size() > capacity_) {
      entries_.erase(entries_.find(*by_use_.back()));
      by_use_.pop_back();
    }
    return entry;
  }

  std::size_t capacity_;
  std::mutex mutex_;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::list<const Key*> by_use_;  // the most recent first
};

}  // namespace chanwise
