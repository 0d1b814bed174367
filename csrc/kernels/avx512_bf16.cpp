#include "kernels.h"

#ifdef X86_BF16_KERNELS
#include <immintrin.h>

#pragma GCC push_options
#pragma GCC target("avx512bf16,avx512f,avx512bw,avx512dq,avx512vl,avx2,fma")
#define BF16_INSTRUCTIONS
constexpr int LANES = 16;
#include "table.h"

const Kernels<BFloat16> avx512_bf16 = table<BFloat16>;
#pragma GCC pop_options
#endif
