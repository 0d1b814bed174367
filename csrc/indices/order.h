// Which samples come in which order. Integer arithmetic only, so every platform gives the same result.
#pragma once

#include <cstdint>
#include <vector>

namespace indices {

// Fills `order` with a permutation of 0..count-1. Each (seed, stream) gives an unrelated one.
void shuffle(int64_t* order, int64_t count, uint64_t seed, uint64_t stream);

// Deals 0..count-1, in order, into `picked` (a uniform choice of `picks` of them) and `rest`.
void split(int64_t* picked, int64_t* rest, int64_t count, int64_t picks, uint64_t seed, uint64_t stream);

// Interleaves quotas[k] draws from each source k, so that every prefix is close to the final mix.
void blend(int16_t* sources, int64_t* draws, const std::vector<int64_t>& quotas);

}  // namespace indices
