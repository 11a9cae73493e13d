// Norms, RoPE and the write to the pools. See `prep` in api.py.
#pragma once

#include <cmath>

#include "pools.h"
#include "scratch.h"
#include "team.h"

namespace paged {

// `x` is padded with zeros to whole vectors. With no `weight`, it is left at unit RMS.
inline void rms_norm(float* x, int64_t dim, const float* weight, float eps) {
  Vec squares = {};
  for (int64_t d = 0; d < dim; d += kLanes) squares += load(x + d) * load(x + d);
  const float scale = 1 / std::sqrt(sum(squares) / dim + eps);
  for (int64_t d = 0; d < dim; ++d) x[d] = x[d] * scale * (weight ? weight[d] : 1);
}

struct Rope {
  int64_t positions = 0, pairs = 0;
  const float *cos = nullptr, *sin = nullptr;

  Rope(Buffer cosines, Buffer sines, int64_t dim) {
    if (!given(cosines)) return;
    positions = extent("cos", cosines, 0), pairs = extent("cos", cosines, 1);
    require(pairs <= dim / 2, "cos", "has more pairs than a head");
    cos = array<ffi::F32>("cos", cosines, {positions, pairs});
    sin = array<ffi::F32>("sin", sines, {positions, pairs});
  }

  bool covers(int64_t lo, int64_t hi) const { return !cos || (lo >= 0 && hi <= positions); }

  void turn(float* __restrict low, float* __restrict high, int64_t position) const {
    for (int64_t i = 0, at = position * pairs; i < pairs; ++i, ++at) {
      const float a = low[i], b = high[i];
      low[i] = a * cos[at] - b * sin[at];
      high[i] = b * cos[at] + a * sin[at];
    }
  }
};

// With no `k` the pools are only measured. With one, their arrays are also the last results.
inline void prep(ffi::ThreadPool threads, Buffer q_in, Buffer k_in, Buffer v_in, Buffer pool_0,
                 Buffer pool_1, Buffer pool_2, Buffer pool_3, Buffer layer, Buffer q_indptr,
                 Buffer kv_lens, Buffer page_indptr, Buffer page_indices, Buffer page_origin,
                 Buffer cos, Buffer sin, Buffer q_norm, Buffer k_norm, Buffer rope_offset,
                 int32_t layers, bool v_norm, float eps, Output q_out, Output refused_out,
                 ffi::RemainingRets new_pools) {
  const int64_t tokens = extent("q", q_in, 0), heads = extent("q", q_in, 1),
                dim = extent("q", q_in, 2);
  const Buffer arrays[] = {pool_0, pool_1, pool_2, pool_3};
  const Pools pools(arrays, dim, layer, layers);
  const Numbers q = numbers("q", q_in, {tokens, heads, dim});
  const Numbers new_q = numbers("the new q", *q_out, {tokens, heads, dim});
  const int64_t kv_heads = given(k_in) ? pools.shape.heads : 0;
  Numbers k = {}, v = {};
  if (kv_heads) {
    k = numbers("k", k_in, {tokens, kv_heads, dim});
    v = given(v_in) ? numbers("v", v_in, {tokens, kv_heads, dim}) : k;
    for (size_t nth = 0; nth < 4 && given(arrays[nth]); ++nth) {
      require(nth < new_pools.size() &&
                  (*new_pools.get<Buffer>(nth))->untyped_data() == arrays[nth].untyped_data(),
              "each pool", "must be aliased to a result");
    }
  }
  const float* q_weight = optional_array<ffi::F32>("q_norm", q_norm, {dim});
  const float* k_weight = optional_array<ffi::F32>("k_norm", k_norm, {dim});
  const Rope rope(cos, sin, dim);
  const Rows rows({q_indptr, kv_lens, page_indptr, page_indices, page_origin}, tokens, pools.shape);
  bool* refused = array<ffi::PRED>("refused", *refused_out, {rows.count});
  const int32_t* offsets = optional_array<ffi::S32>("rope_offset", rope_offset, {rows.count});
  auto offset_of = [&](int64_t r) -> int64_t { return offsets ? offsets[r] : 0; };

  const std::vector<Row> all = rows.read(/*causal=*/true);
  std::vector<const Row*> owners(tokens);
  for (int64_t r = 0; r < rows.count; ++r) {
    const Row& row = all[r];
    const int64_t end = row.start + row.size;
    const bool turns = rope.covers(row.start - offset_of(r), end - offset_of(r));
    refused[r] = row.malformed || (row.size && !(turns && rows.in_pool(row.entry, row.start, end)));
    if (!refused[r]) std::fill_n(owners.begin() + row.first_token, row.size, &row);
  }

  parallel_for(threads, tokens, 8 * tokens * (heads + 2 * kv_heads) * dim, [&](int64_t token) {
    const Row* row = owners[token];
    if (!row) return new_q.clear(token * heads * dim, heads * dim);
    thread_local Scratch scratch;
    float* x = scratch.floats(pools.pitch());
    const int64_t position = row->start + token - row->first_token;
    auto norm_and_turn = [&](const float* weight) {
      if (weight) rms_norm(x, dim, weight, eps);
      rope.turn(x, x + dim / 2, position - offset_of(row - all.data()));
    };
    for (int64_t head = 0; head < heads; ++head) {
      const int64_t at = (token * heads + head) * dim;
      q.get(at, dim, x);
      norm_and_turn(q_weight);
      new_q.set(at, dim, x);
    }
    for (int64_t head = 0; head < kv_heads; ++head) {
      const int64_t at = (token * kv_heads + head) * dim;
      const int64_t index = rows.locate(row->entry, head, position);
      k.get(at, dim, x);
      norm_and_turn(k_weight);
      pools.keys.set(index, x);
      v.get(at, dim, x);
      if (v_norm) rms_norm(x, dim, nullptr, eps);
      pools.values.set(index, x);
    }
  });
}

}  // namespace paged
