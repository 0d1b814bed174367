// Kernels that work on one row at a time.
#pragma once

#include "simd.h"

namespace {

// The head's row kernel. Each row becomes exp(logit - row maximum), with the target's entry zeroed.
// stats[row] is (maximum, sum of exponentials, target logit); a target outside the row gives logit 0.
template <class T>
void exp_rows(T* logits, const Index* targets, float* stats, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index i = 0; i < rows; ++i) {
        T* row = logits + i * width;
        bool here = targets[i] >= 0 && targets[i] < width;
        stats[3 * i] = row_maximum(row, width);
        stats[3 * i + 2] = here ? load(row + targets[i], 1)[0] : 0.0f;
        stats[3 * i + 1] = exp_in_place(row, width, stats[3 * i]);
        if (here) row[targets[i]] = T{};
    }
}

template <class T>
void rms_norm(const T* x, const float* weight, T* y, float* scales, float eps, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index i = 0; i < rows; ++i) {
        const T* row = x + i * width;
        Vec squares{};
        sweep(width, LANEWISE(at, n) { squares += load(row + at, n) * load(row + at, n); });
        float scale = scales[i] = 1.0f / std::sqrt(sum_lanes(squares) / width + eps);
        sweep(width, LANEWISE(at, n) { store(y + i * width + at, load(row + at, n) * scale * load(weight + at, n), n); });
    }
}

// Each of `parts` runs of rows adds its share of the weight gradient to its own row of dweight_parts.
template <class T>
void rms_norm_backward(const T* dy, const T* x, const float* weight, const float* scales, T* dx,
                       float* dweight_parts, Index parts, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index part = 0; part < parts; ++part) {
        float* dweight = dweight_parts + part * width;
        for (Index i = rows * part / parts; i < rows * (part + 1) / parts; ++i) {
            const T *row = x + i * width, *grad = dy + i * width;
            float scale = scales[i];
            Vec dot{};
            sweep(width, LANEWISE(at, n) {
                Vec product = load(grad + at, n) * load(row + at, n) * scale;
                dot += product * load(weight + at, n);
                store(dweight + at, load(dweight + at, n) + product, n);
            });
            float radial = sum_lanes(dot) / width * scale;
            sweep(width, LANEWISE(at, n) {
                Vec value = load(grad + at, n) * load(weight + at, n) - load(row + at, n) * radial;
                store(dx + i * width + at, value * scale, n);
            });
        }
    }
}

// gate_up is [rows, 2 * width], the gate first.
template <class T>
void swiglu(const T* gate_up, T* y, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index i = 0; i < rows; ++i) {
        const T* row = gate_up + 2 * i * width;
        sweep(width, LANEWISE(at, n) {
            Vec gate = load(row + at, n);
            store(y + i * width + at, gate / (1.0f + exp(-gate)) * load(row + width + at, n), n);
        });
    }
}

template <class T>
void swiglu_backward(const T* dy, const T* gate_up, T* dgate_up, Index rows, Index width, int threads) {
#pragma omp parallel for num_threads(threads)
    for (Index i = 0; i < rows; ++i) {
        const T* row = gate_up + 2 * i * width;
        T* result = dgate_up + 2 * i * width;
        sweep(width, LANEWISE(at, n) {
            Vec gate = load(row + at, n), sigmoid = 1.0f / (1.0f + exp(-gate));
            Vec grad = load(dy + i * width + at, n) * sigmoid;
            store(result + at, grad * load(row + width + at, n) * (1.0f + gate * (1.0f - sigmoid)), n);
            store(result + width + at, grad * gate, n);
        });
    }
}

}  // namespace
