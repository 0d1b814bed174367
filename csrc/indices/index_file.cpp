#include "index_file.h"

#include <algorithm>
#include <cerrno>
#include <stdexcept>
#include <system_error>
#include <vector>

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the .idx format is little-endian");

namespace indices {
namespace {

constexpr char kMagic[9] = {'M', 'M', 'I', 'D', 'I', 'D', 'X', 0, 0};
constexpr int64_t kHeaderBytes = 34;
constexpr int kBytesOfDtype[] = {0, 1, 1, 2, 4, 8, 0, 0, 2};  // codes 6 and 7 are floats, never tokens

void require(bool condition, const char* fault) {
  if (!condition) throw std::invalid_argument(fault);
}

void require_io(bool succeeded) {
  if (!succeeded) throw std::system_error(errno, std::generic_category());
}

template <typename T>
void put(std::FILE* file, const T* values, size_t count) {
  require_io(count == 0 || std::fwrite(values, sizeof(T), count, file) == count);
}

std::FILE* create(const std::string& path, bool unnamed) {
  std::FILE* file = std::fopen(path.c_str(), "w+b");
  require_io(file != nullptr);
  if (unnamed) std::remove(path.c_str());
  return file;
}

}  // namespace

IndexView::IndexView(const uint8_t* bytes, int64_t size) {
  require(size >= kHeaderBytes, "is truncated: it ends inside its header");
  require(std::memcmp(bytes, kMagic, sizeof kMagic) == 0, "is not a Megatron index");
  require(load<uint64_t>(bytes + 9, 0) == 1, "has an index version other than 1");
  dtype_code = bytes[17];
  require(dtype_code <= 8 && kBytesOfDtype[dtype_code] != 0, "does not describe integer tokens");
  token_bytes = kBytesOfDtype[dtype_code];
  const uint64_t count = load<uint64_t>(bytes + 18, 0), edges = load<uint64_t>(bytes + 26, 0);
  const char* truncated = "is truncated: it is shorter than its header says";
  require(count <= uint64_t(size) && edges <= uint64_t(size), truncated);
  require(edges >= 1, "is damaged: it has no document table");
  sequences = count;
  documents = edges - 1;
  const int64_t tables = kHeaderBytes + 12 * sequences + 8 * (documents + 1);
  require(size >= tables, truncated);
  require(size == tables || size == tables + sequences, "is truncated or damaged: its size fits no layout");
  has_modes = size > tables;
  lengths_ = bytes + kHeaderBytes;
  starts_ = lengths_ + 4 * sequences;
  boundaries_ = starts_ + 8 * sequences;
  modes_ = bytes + tables;
}

int64_t IndexView::check() const {
  int64_t bytes = 0;
  for (int64_t i = 0; i < sequences; ++i) {
    const int64_t length = load<int32_t>(lengths_, i);
    require(length >= 0, "is damaged: a sequence has a negative length");
    require(load<int64_t>(starts_, i) == bytes, "is damaged: a sequence does not start where the last ends");
    require(!__builtin_add_overflow(bytes, length * token_bytes, &bytes), "is damaged: its lengths overflow");
  }
  int64_t previous = 0;
  for (int64_t i = 0; i <= documents; ++i) {
    const int64_t edge = load<int64_t>(boundaries_, i);
    require(edge >= previous && (i > 0 || edge == 0), "is damaged: its documents are out of order");
    previous = edge;
  }
  require(previous == sequences, "is damaged: its documents do not cover its sequences");
  return bytes;
}

std::pair<int64_t, int64_t> IndexView::measure_tree(int64_t first, int64_t last) const {
  std::vector<int64_t> forks = {0};
  size_t fork = 0;
  int64_t total = 0, conversation = 0, longest = 0;
  for (int64_t i = first; i < last; ++i) {
    const int64_t length = load<int32_t>(lengths_, i);
    require(length > 0 && modes_[i] <= INT8_MAX, "is damaged: a span is empty or of no known kind");
    fork += (modes_[i] & kAtNextFork) != 0;
    require(fork < forks.size(), "is damaged: a branch has no fork");
    if (modes_[i] & (kAtNextFork | kAtSameFork)) conversation = forks[fork];
    total += length;
    conversation += length;
    longest = std::max(longest, conversation);
    if (modes_[i] & kFork) forks.push_back(conversation);
  }
  require(total <= INT32_MAX, "is damaged: a sample is too long");
  return {total, longest};
}

void IndexView::measure(int64_t max_length, int32_t* tokens, uint8_t* fits) const {
  require(has_modes || sequences == 0, "has no span modes");
  require(max_length >= 0, "cannot be cut to a negative length");
  for (int64_t document = 0; document < documents; ++document) {
    const int64_t first = load<int64_t>(boundaries_, document), last = load<int64_t>(boundaries_, document + 1);
    require(0 <= first && first < last && last <= sequences, "is damaged: a sample has no spans");
    if (*std::max_element(modes_ + first, modes_ + last) > kRejectedContext) {
      const auto [total, longest] = measure_tree(first, last);
      tokens[document] = total;
      fits[document] = longest > max_length ? kTreeTooLong : kFits;
      continue;
    }
    const int64_t prompt = load<int32_t>(lengths_, first);
    int64_t chosen = 0, rejected = prompt;
    bool is_pair = false, trains = false;
    for (int64_t i = first; i < last; ++i) {
      const int64_t length = load<int32_t>(lengths_, i);
      require(length > 0, "is damaged: a span is empty or of no known kind");
      trains |= modes_[i] == kTrained && chosen < max_length;
      is_pair |= modes_[i] >= kRejected;
      (modes_[i] >= kRejected ? rejected : chosen) += length;
    }
    int64_t kept = std::min(chosen, max_length);
    if (is_pair && trains) kept += std::min(rejected, max_length) - prompt;
    require(kept <= INT32_MAX, "is damaged: a sample is too long");
    tokens[document] = trains ? kept : 0;
    fits[document] = !trains ? kNothingLeft : std::max(chosen, rejected) > max_length ? kCut : kFits;
  }
}

IndexWriter::IndexWriter(const std::string& path, int token_bytes) : token_bytes_(token_bytes) {
  require(token_bytes == 2 || token_bytes == 4, "tokens are uint16 or int32");
  index_.reset(create(path, false));
  for (File* table : {&starts_, &boundaries_, &modes_}) table->reset(create(path + ".table", true));
  write_header();
  put(boundaries_.get(), &sequences_, 1);
}

void IndexWriter::write_header() {
  const uint64_t version = 1, counts[] = {uint64_t(sequences_), uint64_t(documents_ + 1)};
  const uint8_t dtype_code = token_bytes_ == 2 ? 8 : 4;
  require_io(std::fseek(index_.get(), 0, SEEK_SET) == 0);
  put(index_.get(), kMagic, sizeof kMagic);
  put(index_.get(), &version, 1);
  put(index_.get(), &dtype_code, 1);
  put(index_.get(), counts, 2);
}

void IndexWriter::append(const int32_t* lengths, const int8_t* modes, int64_t spans,
                         const int32_t* spans_per_document, int64_t documents) {
  require(index_ != nullptr, "the index is already finished");
  std::vector<int64_t> starts(spans), boundaries(documents);
  int64_t bytes = bytes_, edge = sequences_;
  for (int64_t i = 0; i < spans; ++i) {
    require(lengths[i] > 0, "a span must hold a token");
    starts[i] = bytes;
    bytes += int64_t(lengths[i]) * token_bytes_;
  }
  for (int64_t i = 0; i < documents; ++i) {
    require(spans_per_document[i] > 0, "a document must hold a span");
    boundaries[i] = edge += spans_per_document[i];
  }
  require(edge == sequences_ + spans, "the documents must cover the spans");
  put(index_.get(), lengths, spans);
  put(starts_.get(), starts.data(), spans);
  put(boundaries_.get(), boundaries.data(), documents);
  put(modes_.get(), modes, spans);
  bytes_ = bytes;
  sequences_ = edge;
  documents_ += documents;
}

void IndexWriter::finish() {
  require(index_ != nullptr, "the index is already finished");
  std::vector<char> block(1 << 20);
  for (File* table : {&starts_, &boundaries_, &modes_}) {
    require_io(std::fseek(table->get(), 0, SEEK_SET) == 0);
    while (size_t count = std::fread(block.data(), 1, block.size(), table->get())) {
      put(index_.get(), block.data(), count);
    }
    require_io(!std::ferror(table->get()));
  }
  write_header();
  require_io(std::fflush(index_.get()) == 0);
  for (File* file : {&index_, &starts_, &boundaries_, &modes_}) file->reset();
}

}  // namespace indices
