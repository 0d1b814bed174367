// Python bindings: checks every buffer, then runs the kernel for the chosen instruction set without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <string>
#include <type_traits>

#include "kernels.h"

namespace py = pybind11;

namespace {

using Named = std::pair<std::string, InstructionSet>;

std::vector<Named> supported() {  // the fastest first
    std::vector<Named> sets;
#ifdef X86_KERNELS
    __builtin_cpu_init();
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        sets.push_back({"avx512", avx512});
#ifdef X86_BF16_KERNELS
    // Only AMD multiplies bfloat16 pairs at the rate of single fp32 values, so elsewhere they are second choice.
    if (!sets.empty() && __builtin_cpu_supports("avx512bf16"))
        sets.insert(__builtin_cpu_is("amd") ? sets.begin() : sets.end(), {"avx512_bf16", {avx512.fp32, avx512_bf16}});
#endif
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) sets.push_back({"avx2", avx2});
#endif
    sets.push_back({"portable", portable});
    return sets;
}

Named active = supported().front();

void require(bool condition, const char* rule) {
    if (!condition) throw py::value_error(rule);
}

// NumPy has no bfloat16, so it arrives as int16.
template <class T>
void require_dtype(const py::array& array) {
    using Stored = std::conditional_t<std::is_same_v<T, BFloat16>, std::int16_t, T>;
    require(array.dtype().equal(py::dtype::of<Stored>()), "a buffer has the wrong dtype");
}

template <class T>
Strided<T> strided(const py::array& array) {
    require_dtype<T>(array);
    return {static_cast<const T*>(array.data()), array.strides(0) / array.itemsize(), array.strides(1) / array.itemsize()};
}

template <class T>
T* buffer(py::array& array, Index size) {
    require_dtype<T>(array);
    require((array.flags() & py::array::c_style) && array.size() == size, "a buffer has the wrong size or strides");
    return static_cast<T*>(array.mutable_data());
}

template <class Kernel, class... Arguments>
void run(Kernel kernel, const Arguments&... arguments) {
    py::gil_scoped_release released;
    kernel(arguments...);
}

// Calls body(kernels, T{}) for the storage type T of `array`.
template <class Body>
void dispatch(const py::array& array, Body body) {
    array.itemsize() == 2 ? body(active.second.bf16, BFloat16{}) : body(active.second.fp32, float{});
}

AttentionShape attention_shape(py::array& qkv, py::array& cos, py::array& sin, py::array& segments) {
    require(qkv.ndim() == 4 && qkv.shape(2) > 2 && qkv.shape(3) % 2 == 0, "qkv must be [tokens, groups, heads + 2, even]");
    require(cos.ndim() > 0 && 2 * cos.shape(cos.ndim() - 1) <= qkv.shape(3), "cos must have at most half a head's channels");
    Index tokens = qkv.shape(0), pairs = cos.shape(cos.ndim() - 1), angles = tokens * pairs, count = segments.shape(0);
    auto* list = reinterpret_cast<const Segment*>(buffer<Index>(segments, 4 * count));
    Index covered = 0, owner = 0;
    for (const Segment* s = list; s < list + count; covered += s->length, ++s) {
        require(s->start == covered && s->length > 0 && s->length <= tokens - covered, "segments must tile the tokens");
        if (s->prefix_length == 0) owner = s->start;
        else require(s->prefix_start >= owner && s->prefix_length > 0 && s->prefix_length <= s->start - s->prefix_start,
                     "a prefix must lie in the segments just before");
    }
    require(covered == tokens, "segments must tile the tokens");
    return {tokens, qkv.shape(1), qkv.shape(2) - 2, qkv.shape(3), pairs,
            buffer<float>(cos, angles), buffer<float>(sin, angles), list, count};
}

}  // namespace

PYBIND11_MODULE(_cpu, m) {
    using A = py::array;
    m.def("instruction_sets", [] {
        std::vector<std::string> names;
        for (const Named& set : supported()) names.push_back(set.first);
        return names;
    });
    m.def("instruction_set", [] { return active.first; });
    m.def("use_instruction_set", [](const std::string& name) {
        for (const Named& set : supported())
            if (set.first == name) return void(active = set);
        throw py::value_error("this CPU cannot run " + name);
    });
    m.def("exp_rows", [](A logits, A targets, A stats, int threads) {
        Index rows = logits.shape(0), width = logits.shape(1);
        dispatch(logits, [&](auto& kernels, auto type) {
            run(kernels.exp_rows, buffer<decltype(type)>(logits, rows * width), buffer<Index>(targets, rows),
                buffer<float>(stats, 3 * rows), rows, width, threads);
        });
    });
    m.def("rms_norm", [](A x, A weight, A y, A scales, float eps, int threads) {
        Index rows = scales.size(), width = weight.size(), size = rows * width;
        dispatch(x, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.rms_norm, buffer<T>(x, size), buffer<float>(weight, width), buffer<T>(y, size),
                buffer<float>(scales, rows), eps, rows, width, threads);
        });
    });
    m.def("rms_norm_backward", [](A dy, A x, A weight, A scales, A dx, A dweight_parts, int threads) {
        Index rows = scales.size(), width = weight.size(), size = rows * width, parts = dweight_parts.shape(0);
        dispatch(x, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.rms_norm_backward, buffer<T>(dy, size), buffer<T>(x, size), buffer<float>(weight, width),
                buffer<float>(scales, rows), buffer<T>(dx, size), buffer<float>(dweight_parts, parts * width), parts,
                rows, width, threads);
        });
    });
    m.def("swiglu", [](A gate_up, A y, int threads) {
        Index rows = y.shape(0), width = y.shape(1), size = rows * width;
        dispatch(y, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.swiglu, buffer<T>(gate_up, 2 * size), buffer<T>(y, size), rows, width, threads);
        });
    });
    m.def("swiglu_backward", [](A dy, A gate_up, A dgate_up, int threads) {
        Index rows = dy.shape(0), width = dy.shape(1), size = rows * width;
        dispatch(dy, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.swiglu_backward, buffer<T>(dy, size), buffer<T>(gate_up, 2 * size),
                buffer<T>(dgate_up, 2 * size), rows, width, threads);
        });
    });
    m.def("product", [](A a, A b, A c, bool accumulate, int threads) {
        require(a.ndim() == 2 && b.ndim() == 2 && a.shape(1) == b.shape(0) && a.shape(1) > 0, "shapes must be [M, K] and [K, N]");
        Index rows = a.shape(0), columns = b.shape(1), depth = a.shape(1);
        Sums sums = c.itemsize() == 2 ? Sums{nullptr, buffer<BFloat16>(c, rows * columns)} : Sums{buffer<float>(c, rows * columns)};
        dispatch(a, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.product, strided<T>(a), strided<T>(b), sums, rows, columns, depth, accumulate, threads);
        });
    });
    m.def("attention", [](A qkv, A cos, A sin, A segments, A out, A lse, int threads) {
        AttentionShape shape = attention_shape(qkv, cos, sin, segments);
        Index rows = shape.tokens * shape.groups * shape.heads_per_group;
        dispatch(qkv, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.attention, shape, buffer<T>(qkv, qkv.size()), buffer<T>(out, rows * shape.width),
                buffer<float>(lse, rows), threads);
        });
    });
    m.def("attention_backward", [](A qkv, A cos, A sin, A segments, A out, A lse, A dout, A dqkv, int threads) {
        AttentionShape shape = attention_shape(qkv, cos, sin, segments);
        Index rows = shape.tokens * shape.groups * shape.heads_per_group;
        dispatch(qkv, [&](auto& kernels, auto type) {
            using T = decltype(type);
            run(kernels.attention_backward, shape, buffer<T>(qkv, qkv.size()), buffer<T>(out, rows * shape.width),
                buffer<float>(lse, rows), buffer<T>(dout, rows * shape.width), buffer<T>(dqkv, qkv.size()), threads);
        });
    });
}
