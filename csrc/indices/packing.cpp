#include "packing.h"

#include <algorithm>
#include <numeric>

namespace indices {
namespace {

using Lengths = std::vector<int64_t>;

struct Bin {
  int64_t tokens = 0;
  Group samples;
  void add(int64_t sample, const Lengths& lengths) {
    tokens += lengths[sample];
    samples.push_back(sample);
  }
  bool operator<(const Bin& other) const { return tokens < other.tokens; }
};
using Bins = std::vector<Bin>;

void sort_longest_first(Group& samples, const Lengths& lengths) {
  std::sort(samples.begin(), samples.end(),
            [&](int64_t a, int64_t b) { return lengths[a] != lengths[b] ? lengths[a] > lengths[b] : a < b; });
}

// Makes the one move or swap that brings two bins closest together. False if none helps.
bool trade(Bin& heavy, Bin& light, const Lengths& lengths) {
  const int64_t gap = heavy.tokens - light.tokens;
  int64_t best_gap = gap, shift = 0;
  size_t give = 0, take = 0;
  for (size_t i = 0; i < heavy.samples.size() && best_gap > 1; ++i) {
    for (size_t j = 0; j <= light.samples.size(); ++j) {  // one past the end takes nothing back
      const int64_t moved = lengths[heavy.samples[i]] - (j < light.samples.size() ? lengths[light.samples[j]] : 0);
      const int64_t new_gap = std::abs(gap - 2 * moved);
      if (new_gap < best_gap) best_gap = new_gap, shift = moved, give = i, take = j;
    }
  }
  if (shift == 0) return false;
  if (take < light.samples.size()) {
    std::swap(heavy.samples[give], light.samples[take]);
  } else {
    light.samples.push_back(heavy.samples[give]);
    heavy.samples.erase(heavy.samples.begin() + give);
  }
  heavy.tokens -= shift;
  light.tokens += shift;
  return true;
}

// Lightens the heaviest bin while any trade can, and leaves the bins heaviest first.
void even_out(Bins& bins, const Lengths& lengths) {
  for (size_t trades_left = 8 * bins.size();; --trades_left) {
    std::stable_sort(bins.rbegin(), bins.rend());
    size_t light = trades_left ? bins.size() - 1 : 0;
    while (light > 0 && !trade(bins[0], bins[light], lengths)) --light;
    if (light == 0) return;
  }
}

// `samples` come longest first, here and in first_fit.
Bins spread(const Group& samples, size_t count, const Lengths& lengths) {
  Bins bins(count);
  for (int64_t sample : samples) std::min_element(bins.begin(), bins.end())->add(sample, lengths);
  even_out(bins, lengths);
  return bins;
}

Bins first_fit(const Group& samples, int64_t budget, const Lengths& lengths) {
  Bins bins;
  for (int64_t sample : samples) {
    auto has_room = [&](const Bin& bin) { return bin.tokens + lengths[sample] <= budget; };
    auto bin = std::find_if(bins.begin(), bins.end(), has_room);
    (bin == bins.end() ? bins.emplace_back() : *bin).add(sample, lengths);
  }
  even_out(bins, lengths);
  return bins;
}

// First fit always succeeds; an even spread replaces it if that needs no more bins.
Bins pack(const Group& samples, int64_t budget, const Lengths& lengths) {
  if (samples.empty()) return {};
  Bins best = first_fit(samples, budget, lengths);
  int64_t total = 0;
  for (int64_t sample : samples) total += lengths[sample];
  for (int64_t count = best.size(); count >= (total - 1) / budget + 1; --count) {
    Bins even = spread(samples, count, lengths);
    if (even[0].tokens > budget) break;
    if (even.size() < best.size() || even[0].tokens < best[0].tokens) best = std::move(even);
  }
  return best;
}

}  // namespace

std::vector<std::vector<Group>> plan_microbatches(const Lengths& lengths, int64_t replicas, int64_t token_budget) {
  Group all(lengths.size());
  std::iota(all.begin(), all.end(), 0);
  sort_longest_first(all, lengths);
  std::vector<std::vector<Group>> plan;
  for (Bin& share : spread(all, replicas, lengths)) {
    sort_longest_first(share.samples, lengths);
    std::vector<Group>& microbatches = plan.emplace_back();
    auto sample = share.samples.begin();
    for (; sample != share.samples.end() && lengths[*sample] > token_budget; ++sample) {
      microbatches.push_back({*sample});
    }
    for (Bin& bin : pack(Group(sample, share.samples.end()), token_budget, lengths)) {
      sort_longest_first(bin.samples, lengths);
      microbatches.push_back(std::move(bin.samples));
    }
  }
  return plan;
}

}  // namespace indices
