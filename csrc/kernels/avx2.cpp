#include "kernels.h"

#ifdef X86_KERNELS
#pragma GCC push_options
#pragma GCC target("avx2,fma")
constexpr int LANES = 8;
#include "table.h"

const InstructionSet avx2{table<float>, table<BFloat16>};
#pragma GCC pop_options
#endif
