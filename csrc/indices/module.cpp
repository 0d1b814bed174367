// Python bindings. Arguments are checked here; megatron_ext/data/_indices.pyi documents them.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <system_error>

#include "index_file.h"
#include "json_scan.h"
#include "order.h"
#include "packing.h"

namespace py = pybind11;
using namespace py::literals;

namespace {

template <typename T>
using Array = py::array_t<T, py::array::c_style>;

constexpr int64_t kLargestCount = int64_t{1} << 40;  // sums of counts then cannot overflow

void require(bool condition, const char* rule) {
  if (!condition) throw py::value_error(rule);
}

template <typename Work>
void without_gil(Work work) {
  py::gil_scoped_release release;
  work();
}

py::tuple check_index(const Array<uint8_t>& bytes) {
  const indices::IndexView index(bytes.data(), bytes.size());
  int64_t bin_bytes = 0;
  without_gil([&] { bin_bytes = index.check(); });
  return py::make_tuple(index.dtype_code, index.sequences, index.documents, index.has_modes, bin_bytes);
}

py::tuple measure(const Array<uint8_t>& bytes, int64_t max_length) {
  const indices::IndexView index(bytes.data(), bytes.size());
  Array<int32_t> tokens(index.documents);
  Array<uint8_t> fits(index.documents);
  without_gil([&] { index.measure(max_length, tokens.mutable_data(), fits.mutable_data()); });
  return py::make_tuple(tokens, fits);
}

void append(indices::IndexWriter& writer, const Array<int32_t>& lengths, const Array<int8_t>& modes,
            const Array<int32_t>& spans_per_document) {
  require(lengths.size() == modes.size(), "each span needs one length and one mode");
  writer.append(lengths.data(), modes.data(), lengths.size(), spans_per_document.data(), spans_per_document.size());
}

Array<int64_t> shuffle(int64_t count, uint64_t seed, uint64_t stream) {
  require(count >= 0, "count must not be negative");
  Array<int64_t> order(count);
  without_gil([&] { indices::shuffle(order.mutable_data(), count, seed, stream); });
  return order;
}

py::tuple split(int64_t count, int64_t picks, uint64_t seed, uint64_t stream) {
  require(0 <= picks && picks <= count, "picks must be between 0 and count");
  Array<int64_t> picked(picks), rest(count - picks);
  without_gil([&] { indices::split(picked.mutable_data(), rest.mutable_data(), count, picks, seed, stream); });
  return py::make_tuple(picked, rest);
}

py::tuple blend(const std::vector<int64_t>& quotas) {
  require(quotas.size() <= INT16_MAX, "too many sources");
  int64_t total = 0;
  for (int64_t quota : quotas) {
    require(0 <= quota && quota <= kLargestCount, "a quota is out of range");
    total += quota;
  }
  Array<int16_t> sources(total);
  Array<int64_t> draws(total);
  without_gil([&] { indices::blend(sources.mutable_data(), draws.mutable_data(), quotas); });
  return py::make_tuple(sources, draws);
}

auto plan_microbatches(const std::vector<int64_t>& lengths, int64_t replicas, int64_t token_budget) {
  require(replicas >= 1 && token_budget >= 1, "replicas and token_budget must be positive");
  for (int64_t length : lengths) require(1 <= length && length <= kLargestCount, "a length is out of range");
  py::gil_scoped_release release;
  return indices::plan_microbatches(lengths, replicas, token_budget);
}

}  // namespace

PYBIND11_MODULE(_indices, module) {
  py::register_local_exception_translator([](std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const std::system_error& failure) {
      errno = failure.code().value();
      PyErr_SetFromErrno(PyExc_OSError);
    }
  });
  py::class_<indices::IndexWriter>(module, "IndexWriter")
      .def(py::init<const std::string&, int>(), "path"_a, "token_bytes"_a)
      .def("append", &append, "lengths"_a, "modes"_a, "spans_per_document"_a)
      .def("finish", &indices::IndexWriter::finish);
  module.def("check_index", &check_index, "index"_a);
  module.def("measure", &measure, "index"_a, "max_length"_a);
  module.def("shuffle", &shuffle, "count"_a, "seed"_a, "stream"_a);
  module.def("split", &split, "count"_a, "picks"_a, "seed"_a, "stream"_a);
  module.def("blend", &blend, "quotas"_a);
  module.def("plan_microbatches", &plan_microbatches, "lengths"_a, "replicas"_a, "token_budget"_a);
  module.def("scan_json", &indices::scan_json, "text"_a, "start"_a);
}
