// Which pages a sparse query reads. See `best_pages` in xla/select.py.
#pragma once

#include <vector>

#include "operands.h"
#include "scratch.h"
#include "team.h"
#include "tiles.h"

namespace paged {

constexpr float kLowest = std::numeric_limits<float>::lowest();
constexpr int64_t kRunPages = 128;  // The most that one task bounds.

// Some consecutive entries of one token's list of pages.
struct PageRun {
  int64_t token, first, count;
};

// Each page's least and greatest keys, as [pages, kv_heads, dim].
class Bounds {
 public:
  Bounds(Buffer least, Buffer greatest)
      : pages(extent("least", least, 0)),
        heads(extent("least", least, 1)),
        dim(extent("least", least, 2)),
        least_(numbers("least", least, {pages, heads, dim})),
        greatest_(numbers("greatest", greatest, {pages, heads, dim})) {
    require(least_.format == greatest_.format, "greatest", "has the wrong dtype");
  }

  // scores[h][i] is the highest score that page ids[i] allows any query of KV head h. `up` and
  // `down` are the queries' positive and negative parts, as [kv_heads, group, pitch].
  void score(const int32_t* ids, int64_t count, const float* up, const float* down, int64_t group,
             int64_t pitch, float* scores, int64_t scores_pitch) const {
    least_.visit([&](const auto* least) {
      const auto* greatest = static_cast<decltype(least)>(greatest_.data);
      auto offset = [&](int64_t nth, int64_t head) {
        return (std::clamp<int64_t>(ids[std::min(nth, count - 1)], 0, pages - 1) * heads + head) *
               dim;
      };
      for (int64_t nth = 0; nth < count; nth += 4) {
        for (int64_t head = 0; head < heads; ++head) {
          int64_t at[4], ahead[4];
          UNROLL for (int i = 0; i < 4; ++i) {
            at[i] = offset(nth + i, head), ahead[i] = offset(nth + i + 8, head);
          }
          auto dot = [&](const float* queries, decltype(least) from, auto& sums) {
            const decltype(least) four[] = {from + at[0], from + at[1], from + at[2], from + at[3]};
            dot_tile(queries, pitch, four, dim, sums, [&](int64_t d) {
              UNROLL for (int i = 0; i < 4; ++i) prefetch(from + ahead[i] + d, 1);
            });
          };
          Quad best = kLowest - Quad{};  // A NaN never replaces it, and so ranks last.
          for (int64_t line = head * group, end = line + group; line < end; line += kDotRows) {
            with_constant<kDotRows>(end - line, [&](auto rows) {
              Quad high[rows()], low[rows()];
              dot(up + line * pitch, greatest, high);
              dot(down + line * pitch, least, low);
              for (int r = 0; r < rows(); ++r) {
                const Quad bound = high[r] + low[r];
                best = bound > best ? bound : best;
              }
            });
          }
          write(scores + head * scores_pitch + nth, best);
        }
      }
    });
  }

  const int64_t pages, heads, dim;

 private:
  const Numbers least_, greatest_;
};

// Writes where the `count` highest of `size` scores are, in order, and returns the end of those.
// Of equals it takes the first. No score is NaN.
inline int32_t* highest(const float* scores, int64_t size, int64_t count, int32_t* places) {
  if (count == 0) return places;
  thread_local Scratch scratch;
  float* ranked = scratch.floats(size);
  std::copy_n(scores, size, ranked);
  std::nth_element(ranked, ranked + count - 1, ranked + size, std::greater<>());
  const float bar = ranked[count - 1];
  int64_t equals = std::count(ranked, ranked + count, bar);
  for (int64_t i = 0; i < size; ++i) {
    if (scores[i] > bar || (scores[i] == bar && equals-- > 0)) *places++ = i;
  }
  return places;
}

inline void best_pages(ffi::ThreadPool threads, Buffer q_in, Buffer least, Buffer greatest,
                       Buffer page_indices, Buffer entry_in, Buffer earlier_in, Output best_out) {
  const Bounds bounds(least, greatest);
  const int64_t tokens = extent("q", q_in, 0), heads = extent("q", q_in, 1), dim = bounds.dim;
  require(heads % bounds.heads == 0, "q", "must have a multiple of the KV heads");
  const Numbers q = numbers("q", q_in, {tokens, heads, dim});
  const int64_t entries = extent("page_indices", page_indices, 0);
  const int32_t* ids = array<ffi::S32>("page_indices", page_indices, {entries});
  const int32_t* entry = array<ffi::S32>("entry", entry_in, {tokens});
  const int32_t* earlier = array<ffi::S32>("earlier", earlier_in, {tokens});
  const int64_t count = extent("the result", *best_out, 2);
  int32_t* best = array<ffi::S32>("the result", *best_out, {tokens, bounds.heads, count});

  // Scores are [kv_heads, total], and each token's begin at a multiple of four.
  std::vector<PageRun> runs;
  std::vector<int64_t> first_score(tokens);
  int64_t total = 0;
  for (int64_t token = 0; token < tokens; ++token) {
    const int64_t size = earlier[token];
    require(size >= 0 && entry[token] >= 0 && entry[token] + size <= entries, "a token's list",
            "is outside page_indices");
    if (size < count) continue;  // It reads them all.
    for (int64_t first = 0; first < size; first += kRunPages) {
      runs.push_back({token, first, std::min(kRunPages, size - first)});
    }
    first_score[token] = total;
    total += round_up(size, 4);
  }
  const std::unique_ptr<float[]> scores(new float[bounds.heads * total]);

  parallel_for(threads, runs.size(), 2 * total * heads * dim, [&](int64_t index) {
    const auto [token, first, size] = runs[index];
    const int64_t pitch = round_up(dim, kLanes);
    thread_local Scratch scratch;
    float *up = scratch.floats(2 * heads * pitch), *down = up + heads * pitch;
    for (int64_t h = 0; h < heads; ++h) q.get((token * heads + h) * dim, dim, up + h * pitch);
    for (int64_t i = 0; i < heads * pitch; ++i) {
      down[i] = std::min(up[i], 0.f), up[i] = std::max(up[i], 0.f);
    }
    bounds.score(ids + entry[token] + first, size, up, down, heads / bounds.heads, pitch,
                 &scores[first_score[token] + first], total);
  });
  parallel_for(threads, tokens * bounds.heads, 64 * total * bounds.heads, [&](int64_t index) {
    const int64_t token = index / bounds.heads, head = index % bounds.heads, size = earlier[token];
    int32_t *places = best + index * count, *end = places + count;
    if (size < count) {
      for (int64_t nth = 0; nth < size; ++nth) *places++ = nth;
    } else {
      places = highest(&scores[head * total + first_score[token]], size, count - 1, places);
    }
    std::fill(places, end, size);
  });
}

}  // namespace paged
