// Reading the untrusted batch of a recurrent layer. See `StateRows` in operands.py.
#pragma once

#include <vector>

#include "operands.h"

namespace paged {

// A row that has tokens. They are in range, and no other row's.
struct StateRow {
  int64_t first, end;
  const float* source;  // Null stands for zeros,
  float* target;        // and here for a state that is not kept.
};

// Returns the rows to run, in the order of their tokens. `pool` has been checked for its shape.
inline std::vector<StateRow> state_rows(Buffer q_indptr, Buffer source, Buffer target, Buffer pool,
                                        Buffer new_pool, int64_t tokens, int64_t longest) {
  require(new_pool.untyped_data() == pool.untyped_data(), "the pool",
          "must be aliased to a result");
  const int64_t count = extent("source", source, 0), pages = extent("the pool", pool, 0);
  const int32_t* bounds = array<ffi::S32>("q_indptr", q_indptr, {count + 1});
  const int32_t* sources = array<ffi::S32>("source", source, {count});
  const int32_t* targets = array<ffi::S32>("target", target, {count});
  const int64_t state_floats = pool.element_count() / pages;
  auto state = [&](int64_t page) {
    const bool in_pool = 0 <= page && page < pages;
    return in_pool ? static_cast<float*>(pool.untyped_data()) + page * state_floats : nullptr;
  };
  std::vector<StateRow> rows;
  for (int64_t r = 0, taken = 0; r < count; ++r) {
    const int64_t first = bounds[r], end = bounds[r + 1];
    if (first < taken || end <= first || end > tokens) continue;
    taken = end;
    if (end - first <= longest) rows.push_back({first, end, state(sources[r]), state(targets[r])});
  }
  return rows;
}

// Writes zeros for the tokens of no row, which have `width` numbers each.
inline void clear_padding(const std::vector<StateRow>& rows, int64_t tokens, int64_t width,
                          Numbers out) {
  int64_t next = 0;
  for (const StateRow& row : rows) {
    out.clear(next * width, (row.first - next) * width);
    next = row.end;
  }
  out.clear(next * width, (tokens - next) * width);
}

}  // namespace paged
