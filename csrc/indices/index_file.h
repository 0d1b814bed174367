// Megatron's .idx format, with one sequence per span and one document per sample.
#pragma once

#include <cstdint>
#include <cstdio>
#include <cstring>
#include <memory>
#include <string>
#include <utility>

namespace indices {

enum Mode : int8_t { kContext = 0, kTrained = 1, kRejected = 2, kRejectedContext = 3 };
enum Flag : int8_t { kFork = 4, kAtNextFork = 8, kAtSameFork = 16 };  // as in data/tokenize/spans.py
enum Fit : uint8_t { kFits = 0, kCut = 1, kNothingLeft = 2, kTreeTooLong = 3 };

// A mapped .idx file. The constructor throws std::invalid_argument unless every table lies inside it.
class IndexView {
 public:
  IndexView(const uint8_t* bytes, int64_t size);

  // Checks every entry, and returns the size in bytes that the .bin must have.
  int64_t check() const;
  // Per document: its tokens once each side is cut to `max_length` (the prompt counted once), and a Fit.
  // A tree is measured uncut.
  void measure(int64_t max_length, int32_t* tokens, uint8_t* fits) const;

  int dtype_code, token_bytes;
  int64_t sequences, documents;
  bool has_modes;

 private:
  // Of the tree in spans [first, last): all its tokens, and those of its longest conversation.
  std::pair<int64_t, int64_t> measure_tree(int64_t first, int64_t last) const;

  template <typename T>
  static T load(const uint8_t* table, int64_t i) {  // the tables are not aligned
    T value;
    std::memcpy(&value, table + i * sizeof(T), sizeof(T));
    return value;
  }
  const uint8_t *lengths_, *starts_, *boundaries_, *modes_;
};

// Writes an .idx in constant memory: later tables wait in unnamed files until the counts are known.
class IndexWriter {
 public:
  IndexWriter(const std::string& path, int token_bytes);
  void append(const int32_t* lengths, const int8_t* modes, int64_t spans, const int32_t* spans_per_document,
              int64_t documents);
  void finish();

 private:
  struct Close {
    void operator()(std::FILE* file) const { std::fclose(file); }
  };
  using File = std::unique_ptr<std::FILE, Close>;
  void write_header();

  File index_, starts_, boundaries_, modes_;
  int token_bytes_;
  int64_t sequences_ = 0, documents_ = 0, bytes_ = 0;
};

}  // namespace indices
