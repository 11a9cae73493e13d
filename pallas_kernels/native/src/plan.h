// Cuts a batch into tasks for attention, and refuses the rows that it cannot read safely.
#pragma once

#include <map>

#include "rows.h"

namespace paged {

enum class Mode : int32_t { kMixed, kDecode, kInvariant, kPrefix };  // In `Mode`'s order.

constexpr int64_t kTileLines = 2 * kLanes;
constexpr int64_t kWhole = -1;

// A token's visit to positions [lo, hi). One that makes several visits has a numbered `part` for
// each, and the parts are merged afterwards.
struct Visit {
  int64_t token, lo, hi, part;
};

// Packed tokens [lo, hi) of the list of pages that begins at `entry`.
struct Run {
  int64_t entry, lo, hi;
};

// A line is one query head of one visit. With G query heads to a KV head, line i is the
// (i % G)-th of them in visit i / G.
struct Task {
  int64_t first_line, lines, kv_head, entry;
  int64_t first_held;  // The positions before this are vacant in its KV head.
  Run packed;          // Every line sees these too.
  bool one_query;
};

struct Merge {
  int64_t token, first_part, parts;
};

// What limits a query, beside its row's origin and its own position.
struct Sight {
  Mode mode;
  int64_t window;  // 0 for none.
  const int32_t *first_visible, *vacant;
  const int32_t *packed_first, *packed_count;
  const int32_t *leader, *shared_pages;
};

class Plan {
 public:
  Plan(const Rows& rows, PoolShape pool, int64_t group, Sight sight, bool* refused)
      : rows_(rows), pool_(pool), group_(group), sight_(sight) {
    const std::vector<Row> all = rows.read(sight.mode != Mode::kPrefix);
    std::map<int32_t, Family> families;
    for (int64_t r = 0; r < rows.count; ++r) {
      const Row& row = all[r];
      refused[r] = row.malformed || (row.size > 1 && sight.mode == Mode::kDecode);
      Family* family = nullptr;
      int64_t oldest = row.oldest;
      if (sight.leader && sight.shared_pages[r] > 0 && rows.claimed_tokens(r) == 1) {
        auto found = families.find(sight.leader[r]);
        if (found == families.end()) found = families.emplace(sight.leader[r], family_of(r)).first;
        family = &found->second;
        refused[r] |= !family->readable;
        oldest += sight.shared_pages[r] * pool.page_size;
      }
      if (row.size && !refused[r]) refused[r] = !add_row(r, row, oldest, family);
    }
    for (const auto& [leader, family] : families) add_family(family);
  }

  std::vector<Visit> visits;
  std::vector<Task> tasks;
  std::vector<Merge> merges;
  int64_t parts = 0, scores = 0;

 private:
  // The pages that a row lists, of which the first begins at position `oldest`.
  struct List {
    int64_t row, entry, oldest;
  };

  // Which of several equal parts of its row's packed runs a task reads. With no parts, it reads
  // none.
  struct Part {
    int64_t nth, parts;
  };

  // Rows that begin with the same pages, which are read once, from the first row's list.
  struct Family {
    List list;
    int64_t length;
    bool readable;
    std::vector<Merge> members;
  };

  // A lone query over many keys is split, so that every thread has work. The cuts follow from
  // its own keys, so its bits depend on neither its neighbours nor the number of threads.
  static int64_t split_keys(int64_t keys) {
    return round_up(std::max<int64_t>(keys / 16, 512), 64);
  }
  static int64_t count_splits(int64_t keys) { return ceil_div(keys, split_keys(keys)); }

  Family family_of(int64_t r) const {
    const int64_t pages = sight_.shared_pages[r], entry = rows_.first_entry(r);
    const int64_t length = pages * pool_.page_size;
    const bool listed = rows_.lists(r, pages) && rows_.in_pool(entry, 0, length);
    return {{r, entry, 0}, length, listed && holds_runs(r), {}};
  }

  Run run_of(int64_t r, int64_t head, Part part = {0, 1}) const {
    const int64_t at = r * pool_.heads + head;
    if (!sight_.packed_count || !part.parts || sight_.packed_count[at] <= 0) return {0, 0, 0};
    const int64_t first = sight_.packed_first[at], count = sight_.packed_count[at];
    return {rows_.first_entry(r), first + count * part.nth / part.parts,
            first + count * (part.nth + 1) / part.parts};
  }

  bool holds_runs(int64_t r) const {
    for (int64_t head = 0; head < pool_.heads; ++head) {
      const Run run = run_of(r, head);
      if (run.lo < run.hi && !rows_.holds_packed(r, run.lo, run.hi)) return false;
    }
    return true;
  }

  // A row's longest packed run may be far longer than its list, and is then what needs splitting.
  int64_t count_splits(int64_t keys, int64_t r) const {
    int64_t splits = count_splits(keys);
    for (int64_t head = 0; head < pool_.heads; ++head) {
      const Run run = run_of(r, head);
      splits = std::max(splits, count_splits(run.hi - run.lo));
    }
    return splits;
  }

  Visit visit_of(const Row& row, int64_t nth, int64_t oldest) const {
    const int64_t token = row.first_token + nth;
    const int64_t hi = row.start + (sight_.mode == Mode::kPrefix ? 0 : nth) + 1;
    const int64_t edge = sight_.first_visible ? sight_.first_visible[token]
                         : sight_.window      ? hi - sight_.window
                                              : 0;
    return {token, std::max(oldest, edge), hi, kWhole};
  }

  // False if it would read a page that is not in the pool.
  bool add_row(int64_t r, const Row& row, int64_t oldest, Family* family) {
    const List list{r, row.entry, row.oldest};
    Visit all = visit_of(row, row.size - 1, oldest);
    for (int64_t nth = 0; nth < row.size; ++nth) {
      all.lo = std::min(all.lo, visit_of(row, nth, oldest).lo);
    }
    if (!rows_.in_pool(row.entry, all.lo, all.hi) || !holds_runs(r)) return false;

    if (row.size > 1 || sight_.mode == Mode::kInvariant) {
      for (int64_t nth = 0; nth < row.size; ++nth) visits.push_back(visit_of(row, nth, oldest));
      add_tasks(row.size, list, {0, 1}, false);
      return true;
    }
    const int64_t keys = std::max<int64_t>(all.hi - all.lo, 0);
    const int64_t own = family ? count_splits(keys) : count_splits(keys, r);
    const int64_t shared = family ? count_splits(family->length, family->list.row) : 0;
    const bool merged = family || own > 1;
    for (int64_t nth = 0; nth < own; ++nth) {
      const int64_t lo = all.lo + nth * split_keys(keys),
                    hi = std::min(lo + split_keys(keys), all.hi);
      visits.push_back({all.token, lo, hi, merged ? parts + shared + nth : kWhole});
      add_tasks(1, list, {nth, family ? 0 : own}, true);
    }
    if (merged) {
      merges.push_back({all.token, parts, shared + own});
      parts += shared + own;
      if (family) family->members.push_back(merges.back());
    }
    return true;
  }

  void add_family(const Family& family) {
    if (family.members.empty()) return;
    const int64_t span = split_keys(family.length);
    const int64_t splits = count_splits(family.length, family.list.row);
    for (int64_t nth = 0; nth < splits; ++nth) {
      const int64_t lo = nth * span, hi = std::min(lo + span, family.length);
      for (const Merge& member : family.members) {
        visits.push_back({member.token, lo, hi, member.first_part + nth});
      }
      add_tasks(family.members.size(), family.list, {nth, splits}, family.members.size() == 1);
    }
  }

  // Tasks for the last `count` visits, which read through one list of pages.
  void add_tasks(int64_t count, List list, Part part, bool one_query) {
    const int64_t end = visits.size() * group_, first = end - count * group_;
    for (int64_t head = 0; head < pool_.heads; ++head) {
      const int64_t held =
          list.oldest + (sight_.vacant ? sight_.vacant[list.row * pool_.heads + head] : 0);
      const Run run = run_of(list.row, head, part);
      const Visit& last = visits.back();
      const int64_t keys = std::max<int64_t>(last.hi - std::max(last.lo, held), 0);
      scores += count * group_ * (keys + run.hi - run.lo);
      for (int64_t line = first; line < end; line += kTileLines) {
        tasks.push_back(
            {line, std::min(kTileLines, end - line), head, list.entry, held, run, one_query});
      }
    }
  }

  const Rows& rows_;
  const PoolShape pool_;
  const int64_t group_;
  const Sight sight_;
};

}  // namespace paged
