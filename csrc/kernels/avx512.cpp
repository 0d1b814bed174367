#include "kernels.h"

#ifdef X86_KERNELS
#pragma GCC push_options
#pragma GCC target("avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
constexpr int LANES = 16;
#include "table.h"

const InstructionSet avx512{table<float>, table<BFloat16>};
#pragma GCC pop_options
#endif
