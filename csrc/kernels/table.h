// All kernels for the including file's LANES and target.
#pragma once

#include "attention.h"
#include "product.h"
#include "rows.h"

namespace {

template <class T>
constexpr Kernels<T> table{
    exp_rows<T>, rms_norm<T>, rms_norm_backward<T>, swiglu<T>, swiglu_backward<T>,
    attention<T>, attention_backward<T>, product<T>,
};

}  // namespace
