#include "order.h"

#include <algorithm>
#include <numeric>

namespace indices {
namespace {

// SplitMix64. The standard library's distributions differ between implementations.
class Random {
 public:
  Random(uint64_t seed, uint64_t stream) : state_(mix(mix(seed) + stream)) {}

  int64_t below(int64_t bound) {
    state_ += 0x9E3779B97F4A7C15;
    return (static_cast<unsigned __int128>(mix(state_)) * static_cast<uint64_t>(bound)) >> 64;
  }

 private:
  static uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB;
    return x ^ (x >> 31);
  }
  uint64_t state_;
};

}  // namespace

void shuffle(int64_t* order, int64_t count, uint64_t seed, uint64_t stream) {
  // Inside-out Fisher-Yates. Partners are drawn a block ahead, so that their cache misses overlap.
  constexpr int64_t kBlock = 64;
  Random random(seed, stream);
  int64_t partners[kBlock];
  for (int64_t first = 0; first < count; first += kBlock) {
    const int64_t size = std::min(kBlock, count - first);
    for (int64_t i = 0; i < size; ++i) {
      partners[i] = random.below(first + i + 1);
      __builtin_prefetch(order + partners[i], 1);
    }
    for (int64_t i = 0; i < size; ++i) {
      order[first + i] = first + i;
      std::swap(order[first + i], order[partners[i]]);
    }
  }
}

void split(int64_t* picked, int64_t* rest, int64_t count, int64_t picks, uint64_t seed, uint64_t stream) {
  Random random(seed, stream);
  for (int64_t i = 0; i < count; ++i) {
    const bool pick = random.below(count - i) < picks;
    *(pick ? picked++ : rest++) = i;
    picks -= pick;
  }
}

void blend(int16_t* sources, int64_t* draws, const std::vector<int64_t>& quotas) {
  const int64_t total = std::accumulate(quotas.begin(), quotas.end(), int64_t{0});
  std::vector<int64_t> owed(quotas.size()), taken(quotas.size());  // owed is in units of 1/total draws
  for (int64_t i = 0; i < total; ++i) {
    size_t next = 0;
    int64_t most = INT64_MIN;
    for (size_t k = 0; k < quotas.size(); ++k) {
      owed[k] += quotas[k];
      if (owed[k] > most) most = owed[k], next = k;
    }
    owed[next] -= total;
    sources[i] = next;
    draws[i] = taken[next]++;
  }
}

}  // namespace indices
