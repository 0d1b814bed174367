// Finds where a JSON object or array ends without parsing it, so that one reader can feed many parsers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

namespace indices {

// Returns the end of the value at `start` (-1 if `text` ends first), and its deepest nesting.
// A value that lacks a quote or a bracket is ended as early as possible, to spare the rows after it.
inline std::pair<int64_t, int64_t> scan_json(std::string_view text, size_t start) {
  std::string open;  // the brackets not yet closed
  size_t deepest = 0, arrays = 0;
  char previous = 0;
  bool starts_line = false;
  for (size_t i = start; i < text.size(); ++i) {
    const char c = text[i];
    if (c == ' ' || c == '\t' || c == '\r' || c == '\n') {
      starts_line |= c == '\n';
      continue;
    }
    if (c == '"') {
      // No valid string holds a line break.
      for (++i; i < text.size() && text[i] != '"' && text[i] != '\n'; ++i) i += text[i] == '\\';
    } else if (c == '{' || c == '[') {
      const bool wants_key = !open.empty() && open.back() == '{' && previous != ':';
      if (c == '{' && starts_line && wants_key) return {i, deepest};  // this is the next row
      open.push_back(c);
      arrays += c == '[';
      deepest = std::max(deepest, open.size());
    } else if (c == ']' ? arrays > 0 : c == '}' && open.size() > arrays) {
      for (char closed = 0; closed != (c == ']' ? '[' : '{'); open.pop_back()) {
        closed = open.back();
        arrays -= closed == '[';
      }
      if (open.empty()) return {i + 1, deepest};
    }
    previous = c;
    starts_line = i < text.size() && text[i] == '\n';
  }
  return {-1, deepest};
}

}  // namespace indices
