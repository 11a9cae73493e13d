// Reading a ragged batch whose bounds and page ids cannot be trusted. See `Rows` in operands.py.
// Positions are int64 here, so that no int32 in a table can overflow them.
#pragma once

#include <vector>

#include "operands.h"

namespace paged {

// [layers * pages, kv_heads, page_size, dim], of which a call works on one `layer`.
struct PoolShape {
  int64_t layers, pages, heads, page_size, dim, layer;

  // The number of a vector in either pool.
  int64_t index(int64_t of_layer, int64_t page, int64_t head, int64_t offset) const {
    return ((of_layer * pages + page) * heads + head) * page_size + offset;
  }
};

struct Row {
  int64_t first_token;
  int64_t size;    // 0 for a row that idles or is malformed.
  int64_t start;   // The position of the first token.
  int64_t oldest;  // The first position of its first page.
  int64_t entry;   // Where page 0 would be in `page_indices`.
  bool malformed;
};

class Rows {
 public:
  // The first five operands are the fields of `Rows`, up to `page_origin`.
  Rows(const Buffer (&fields)[5], int64_t tokens, PoolShape pool)
      : count(extent("kv_lens", fields[1], 0)),
        entries_(extent("page_indices", fields[3], 0)),
        tokens_(tokens),
        pool_(pool),
        q_indptr_(array<ffi::S32>("q_indptr", fields[0], {count + 1})),
        kv_lens_(array<ffi::S32>("kv_lens", fields[1], {count})),
        page_indptr_(array<ffi::S32>("page_indptr", fields[2], {count + 1})),
        page_indices_(array<ffi::S32>("page_indices", fields[3], {entries_})),
        page_origin_(optional_array<ffi::S32>("page_origin", fields[4], {count})) {}

  // Unless `causal`, every query stands at its row's last key.
  std::vector<Row> read(bool causal) const {
    std::vector<Row> rows(count);
    int64_t taken = 0;  // Tokens before this are an earlier row's.
    for (int64_t r = 0; r < count; ++r) {
      const int64_t first = q_indptr_[r], size = claimed_tokens(r), length = kv_lens_[r];
      const bool in_range = first >= 0 && size >= 0 && first + size <= tokens_;
      const int64_t origin = page_origin_ ? page_origin_[r] : 0;
      const int64_t start = length - (causal ? size : 1);
      const bool sound = in_range && first >= taken && start >= 0 && origin >= 0 &&
                         start / pool_.page_size >= origin &&
                         lists(r, ceil_div(length, pool_.page_size) - origin);
      if (in_range && size > 0) taken = std::max(taken, first + size);
      rows[r] =
          sound ? Row{first, size, start, origin * pool_.page_size, first_entry(r) - origin, false}
                : Row{0, 0, 0, 0, 0, size != 0};
    }
    return rows;
  }

  int64_t claimed_tokens(int64_t r) const { return int64_t{q_indptr_[r + 1]} - q_indptr_[r]; }
  int64_t first_entry(int64_t r) const { return page_indptr_[r]; }

  // Whether row `r` lists at least this many pages.
  bool lists(int64_t r, int64_t pages) const {
    const int64_t first = page_indptr_[r], end = page_indptr_[r + 1];
    return first >= 0 && first <= end && end <= entries_ && pages <= end - first;
  }

  // Whether the pool has the pages of positions [lo, hi), which a row must list.
  bool in_pool(int64_t entry, int64_t lo, int64_t hi) const {
    const int64_t end = ceil_div(hi, pool_.page_size);
    for (int64_t nth = lo / pool_.page_size; nth < end; ++nth) {
      const int64_t page = page_indices_[entry + nth];
      if (page < 0 || page >= pool_.pages) return false;
    }
    return true;
  }

  // Where a position that has passed `in_pool` is, in either pool.
  int64_t locate(int64_t entry, int64_t head, int64_t position) const {
    const int64_t page = page_indices_[entry + position / pool_.page_size];
    return pool_.index(pool_.layer, page, head, position % pool_.page_size);
  }

  // Whether row `r` lists the packed tokens [lo, hi), on pages that the pool has.
  bool holds_packed(int64_t r, int64_t lo, int64_t hi) const {
    const int64_t cells = pool_.layers * pool_.heads;  // In a page.
    return lo >= 0 && lists(r, ceil_div(hi, cells * pool_.page_size)) &&
           in_pool(first_entry(r), lo / cells, ceil_div(hi, cells));
  }

  // Where a packed token that has passed `holds_packed` is. See `Packed` in operands.py.
  int64_t locate_packed(int64_t first_entry, int64_t token) const {
    const int64_t cell = token / pool_.page_size, part = cell / pool_.heads;
    const int64_t page = page_indices_[first_entry + part / pool_.layers];
    return pool_.index(part % pool_.layers, page, cell % pool_.heads, token % pool_.page_size);
  }

  const int64_t count;

 private:
  const int64_t entries_, tokens_;
  const PoolShape pool_;
  const int32_t *q_indptr_, *kv_lens_, *page_indptr_, *page_indices_, *page_origin_;
};

}  // namespace paged
