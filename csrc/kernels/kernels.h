// The CPU kernels' interface. One source (the other headers here) is compiled once per instruction set.
#pragma once

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

#if defined(__x86_64__) && defined(__GNUC__) && !defined(__clang__)
#define X86_KERNELS
#if __GNUC__ >= 11
#define X86_BF16_KERNELS
#endif
#endif

using Index = std::int64_t;

struct BFloat16 {
    std::uint16_t bits;
};

// Queries [start, start + length) see the whole prefix, and their own keys causally.
// A segment with a prefix directly follows the segment that holds that prefix.
struct Segment {
    Index start, length, prefix_start, prefix_length;
};

// qkv is [tokens, groups, heads_per_group + 2, width]: a group's query heads, its key, its value.
struct AttentionShape {
    Index tokens, groups, heads_per_group, width;
    Index pairs;             // of channels that rotate, which are a head's first
    const float *cos, *sin;  // [tokens, pairs]
    const Segment* segments;
    Index segment_count;
};

template <class T>
struct Strided {
    const T* data;
    Index row_stride, column_stride;

    const T* at(Index row, Index column) const { return data + row * row_stride + column * column_stride; }
};

// A dense matrix that a product writes or adds to: in fp32, in bfloat16, or absent.
struct Sums {
    float* wide = nullptr;
    BFloat16* narrow = nullptr;
};

// T is the storage type. All sums are fp32, and no result depends on the thread count.
template <class T>
struct Kernels {
    void (*exp_rows)(T* logits, const Index* targets, float* stats, Index rows, Index width, int threads);
    void (*rms_norm)(const T* x, const float* weight, T* y, float* scales, float eps, Index rows, Index width,
                     int threads);
    void (*rms_norm_backward)(const T* dy, const T* x, const float* weight, const float* scales, T* dx,
                              float* dweight_parts, Index parts, Index rows, Index width, int threads);
    void (*swiglu)(const T* gate_up, T* y, Index rows, Index width, int threads);
    void (*swiglu_backward)(const T* dy, const T* gate_up, T* dgate_up, Index rows, Index width, int threads);
    void (*attention)(const AttentionShape&, const T* qkv, T* out, float* lse, int threads);
    void (*attention_backward)(const AttentionShape&, const T* qkv, const T* out, const float* lse,
                               const T* dout, T* dqkv, int threads);
    void (*product)(Strided<T> a, Strided<T> b, Sums c, Index rows, Index columns, Index depth, bool accumulate,
                    int threads);
};

struct InstructionSet {
    Kernels<float> fp32;
    Kernels<BFloat16> bf16;
};

extern const InstructionSet portable;
#ifdef X86_KERNELS
extern const InstructionSet avx2, avx512;
#endif
#ifdef X86_BF16_KERNELS
extern const Kernels<BFloat16> avx512_bf16;
#endif
