// The gated delta rule, a token at a time. See xla/delta.py for its definition.
//
// The columns of a state never meet, so a task takes a strip of them through all of a row's tokens
// in the L1 cache. One pass over the strip updates it, looks up the token's query, and looks up the
// next token's key. Every sum runs down a column in order, so no cut of the work changes a bit.
// XLA's threads flush subnormals, so a state that decays never slows down.
#pragma once

#include <cmath>

#include "scratch.h"
#include "state_rows.h"
#include "team.h"
#include "tiles.h"

namespace paged {

constexpr int kStripVectors = 4, kStripColumns = kStripVectors * kLanes;
using StripLine = std::array<Vec, kStripVectors>;

// kStripColumns columns of a state, in the pool or in scratch.
template <typename Float>
struct StateStrip {
  Float* data;
  int64_t pitch;

  Float* line(int64_t index) const { return data + index * pitch; }
};

// What the strip gives for a key. `update_strip` has the same sum.
inline StripLine recall(StateStrip<const float> state, int64_t lines, const float* key,
                        Prefetcher& ahead) {
  StripLine recalled{};
  for (int64_t d = 0; d < lines; ++d) {
    ahead.fetch<sizeof(StripLine) / 2>();
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      recalled[v] = multiply_add(load(state.line(d) + v * kLanes), splat(key[d]), recalled[v]);
    }
  }
  return recalled;
}

struct StripUpdate {
  const float *query, *key, *next_key;
  float decay;
  StripLine correction;
};

// Writes the next state, which may replace the last. Returns what it gives for the query, and for
// the next key.
template <bool Prefetches>
INLINE std::array<StripLine, 2> update_strip(StateStrip<const float> from, StateStrip<float> to,
                                             int64_t lines, StripUpdate token, Prefetcher& ahead) {
  StripLine out{}, recalled{};
  for (int64_t d = 0; d < lines; ++d) {
    if constexpr (Prefetches) ahead.fetch<sizeof(StripLine) / 2>();
    const Vec query = splat(token.query[d]), key = splat(token.key[d]);
    const Vec next_key = splat(token.next_key[d]);
    UNROLL for (int v = 0; v < kStripVectors; ++v) {
      const Vec decayed = load(from.line(d) + v * kLanes) * token.decay;
      const Vec state = multiply_add(key, token.correction[v], decayed);
      store(to.line(d) + v * kLanes, state);
      out[v] = multiply_add(state, query, out[v]);
      recalled[v] = multiply_add(state, next_key, recalled[v]);
    }
  }
  return {out, recalled};
}

struct DeltaRule {
  int64_t key_heads, heads, key_dim, value_dim;
  const float *q, *k, *v, *log_decay, *beta;
  float* out;

  // Runs a row on one head's strip that begins at `column`.
  void run(const StateRow& row, int64_t head, int64_t column) const {
    const int64_t columns = std::min<int64_t>(kStripColumns, value_dim - column);
    const int64_t head_floats = key_dim * value_dim, corner = head * head_floats + column;
    const bool is_whole = columns == kStripColumns;
    // The pool's lines are a power of two apart, and would crowd into a few sets of the cache.
    thread_local Scratch scratch;
    const StateStrip<float> packed{scratch.floats(key_dim * kStripColumns), kStripColumns};

    StateStrip<const float> from{packed.data, packed.pitch};
    if (row.source && is_whole) {
      from = {row.source + corner, value_dim};
    } else {
      std::fill_n(packed.data, key_dim * kStripColumns, 0.f);
      if (row.source) copy({row.source + corner, value_dim}, packed, columns);
    }
    // A thread's next tasks are the next head's, of whose state each strip asks for its share.
    Prefetcher ahead(from.data, (head_floats + column * (key_dim - 1)) * sizeof(float));

    StripLine recalled = recall(from, key_dim, k + key_offset(row.first, head), ahead);
    for (int64_t token = row.first; token < row.end; ++token) {
      const bool is_last = token + 1 == row.end;
      if (token + 2 < row.end) prefetch_token(token + 2, head, column);
      const int64_t gate = token * heads + head, at = key_offset(token, head);
      StripUpdate update{
          q + at, k + at, k + key_offset(token + !is_last, head), std::exp(log_decay[gate]), {}};
      std::memcpy(&update.correction, v + gate * value_dim + column, columns * sizeof(float));
      UNROLL for (int i = 0; i < kStripVectors; ++i) {
        Vec& value = update.correction[i];
        value = multiply_add(recalled[i], splat(-update.decay), value) * beta[gate];
      }
      const bool to_pool = is_last && row.target && is_whole;
      const auto to = to_pool ? StateStrip<float>{row.target + corner, value_dim} : packed;
      const auto found = token == row.first ? update_strip<true>(from, to, key_dim, update, ahead)
                                            : update_strip<false>(from, to, key_dim, update, ahead);
      std::memcpy(out + gate * value_dim + column, &found[0], columns * sizeof(float));
      from = {to.data, to.pitch}, recalled = found[1];
    }
    if (row.target && !is_whole) copy(from, {row.target + corner, value_dim}, columns);
  }

 private:
  int64_t key_offset(int64_t token, int64_t head) const {
    return (token * key_heads + head / (heads / key_heads)) * key_dim;
  }

  void copy(StateStrip<const float> from, StateStrip<float> to, int64_t columns) const {
    for (int64_t d = 0; d < key_dim; ++d) std::copy_n(from.line(d), columns, to.line(d));
  }

  void prefetch_token(int64_t token, int64_t head, int64_t column) const {
    const int64_t at = (token * heads + head) * value_dim + column;
    prefetch(q + key_offset(token, head), key_dim * sizeof(float));
    prefetch(k + key_offset(token, head), key_dim * sizeof(float));
    prefetch(v + at, sizeof(StripLine));
    prefetch(out + at, sizeof(StripLine));
  }
};

// With `decode`, a row of several tokens counts as padding.
inline void delta_rule(ffi::ThreadPool threads, Buffer q, Buffer k, Buffer v, Buffer log_decay,
                       Buffer beta, Buffer pool, Buffer q_indptr, Buffer source, Buffer target,
                       bool decode, Output result, Output new_pool) {
  const int64_t tokens = extent("q", q, 0), key_heads = extent("q", q, 1);
  const int64_t key_dim = extent("q", q, 2), heads = extent("v", v, 1);
  const int64_t value_dim = extent("v", v, 2);
  require(heads % key_heads == 0, "v", "has heads that are no multiple of those of q");
  const DeltaRule rule{key_heads,
                       heads,
                       key_dim,
                       value_dim,
                       array<ffi::F32>("q", q, {tokens, key_heads, key_dim}),
                       array<ffi::F32>("k", k, {tokens, key_heads, key_dim}),
                       array<ffi::F32>("v", v, {tokens, heads, value_dim}),
                       array<ffi::F32>("log_decay", log_decay, {tokens, heads}),
                       array<ffi::F32>("beta", beta, {tokens, heads}),
                       array<ffi::F32>("the result", *result, {tokens, heads, value_dim})};
  array<ffi::F32>("the pool", pool, {extent("the pool", pool, 0), heads, key_dim, value_dim});
  const auto rows =
      state_rows(q_indptr, source, target, pool, *new_pool, tokens, decode ? 1 : tokens);

  clear_padding(rows, tokens, heads * value_dim, {rule.out, Format::kFloat32});
  const int64_t strips = ceil_div(value_dim, kStripColumns), row_tasks = heads * strips;
  const int64_t work = 4 * tokens * heads * key_dim * value_dim;
  parallel_for(threads, rows.size() * row_tasks, work, [&](int64_t task) {
    rule.run(rows[task / row_tasks], task % row_tasks / strips, task % strips * kStripColumns);
  });
}

}  // namespace paged
