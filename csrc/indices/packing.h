// Dividing one global batch among replicas and microbatches.
#pragma once

#include <cstdint>
#include <vector>

namespace indices {

using Group = std::vector<int64_t>;  // positions into `lengths`

// [replica][microbatch]. Microbatches, and the samples in each, come longest first.
std::vector<std::vector<Group>> plan_microbatches(const std::vector<int64_t>& lengths, int64_t replicas,
                                                  int64_t token_budget);

}  // namespace indices
