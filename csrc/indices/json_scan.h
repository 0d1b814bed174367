// Finds where a JSON object or array ends without parsing it, so that one reader can feed many parsers.
#pragma once

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

namespace indices {

// Returns one past the bracket that closes the one at `start` (-1 if `text` ends first), and the deepest nesting.
inline std::pair<int64_t, int64_t> scan_json(std::string_view text, size_t start) {
  int64_t depth = 0, deepest = 0;
  for (size_t i = start; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '"') {
      // No valid string holds a line break, so stopping at one confines a missing quote to its line.
      for (++i; i < text.size() && text[i] != '"' && text[i] != '\n'; ++i) i += text[i] == '\\';
    } else if (c == '{' || c == '[') {
      deepest = std::max(deepest, ++depth);
    } else if ((c == '}' || c == ']') && --depth <= 0) {
      return {i + 1, deepest};
    }
  }
  return {-1, deepest};
}

}  // namespace indices
