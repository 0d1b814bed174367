#include "kernels.h"

constexpr int LANES = 4;
#include "table.h"

const InstructionSet portable{table<float>, table<BFloat16>};
