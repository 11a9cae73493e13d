// Attention over pages, for decode, prefill and shared prefixes alike. See `attention` in api.py.
#pragma once

#include <cmath>

#include "softmax.h"
#include "team.h"

namespace paged {

// Where a line's result goes: straight to the output, or to a part that is merged later.
class Results {
 public:
  Results(Numbers out, float* lse, int64_t heads, int64_t dim, int64_t parts)
      : out_(out),
        lse_(lse),
        heads_(heads),
        dim_(dim),
        parts_(new float[parts * heads * (dim + 2)]) {}

  // `sums` are weighted by exp(score - top), and those weights add up to `total`.
  void put(const Visit& visit, int64_t head, float* sums, float top, float total) const {
    if (visit.part == kWhole) return finish(visit.token, head, sums, top, total);
    float* to = part(visit.part, head);
    std::copy_n(sums, dim_, to);
    to[dim_] = top, to[dim_ + 1] = total;
  }

  void merge(const Merge& merge, int64_t head) const {
    const int64_t first = merge.first_part, end = first + merge.parts;
    float top = kFloor, total = 0, *sums = part(first, head);
    for (int64_t p = first; p < end; ++p) top = std::max(top, part(p, head)[dim_]);
    for (int64_t p = first; p < end; ++p) {
      const float *own = part(p, head), share = std::exp(own[dim_] - top);
      total += own[dim_ + 1] * share;
      for (int64_t d = 0; d < dim_; ++d) sums[d] = own[d] * share + (p == first ? 0 : sums[d]);
    }
    finish(merge.token, head, sums, top, total);
  }

 private:
  float* part(int64_t p, int64_t head) const { return &parts_[(p * heads_ + head) * (dim_ + 2)]; }

  void finish(int64_t token, int64_t head, float* sums, float top, float total) const {
    const float divisor = total == 0 ? 1 : total;
    for (int64_t d = 0; d < dim_; ++d) sums[d] /= divisor;
    out_.set((token * heads_ + head) * dim_, dim_, sums);
    lse_[token * heads_ + head] = top + std::log(total);
  }

  const Numbers out_;
  float* const lse_;
  const int64_t heads_, dim_;
  const std::unique_ptr<float[]> parts_;
};

inline void attention(ffi::ThreadPool threads, Buffer q_in, Buffer pool_0, Buffer pool_1,
                      Buffer pool_2, Buffer pool_3, Buffer layer, Buffer q_indptr, Buffer kv_lens,
                      Buffer page_indptr, Buffer page_indices, Buffer page_origin,
                      Buffer first_visible, Buffer leader, Buffer shared_pages, Buffer vacant,
                      Buffer packed_first, Buffer packed_count, Buffer bias_in, int32_t layers,
                      float scale, int32_t window, int32_t mode, Output out_buffer,
                      Output lse_buffer, Output refused) {
  const int64_t tokens = extent("q", q_in, 0), heads = extent("q", q_in, 1),
                dim = extent("q", q_in, 2);
  const Pools pools({pool_0, pool_1, pool_2, pool_3}, dim, layer, layers);
  require(heads % pools.shape.heads == 0, "q", "must have a multiple of the KV heads");
  require(mode >= 0 && mode <= static_cast<int32_t>(Mode::kPrefix), "mode", "is unknown");
  const int64_t group = heads / pools.shape.heads, pitch = pools.pitch();
  const Numbers q = numbers("q", q_in, {tokens, heads, dim});
  const Numbers out = numbers("the output", *out_buffer, {tokens, heads, dim});
  float* lse = array<ffi::F32>("the LSE", *lse_buffer, {tokens, heads});
  const float* bias = optional_array<ffi::F32>(
      "bias", bias_in, {extent("k_pool", pool_0, 0), pools.shape.heads, pools.shape.page_size});
  const Rows rows({q_indptr, kv_lens, page_indptr, page_indices, page_origin}, tokens, pools.shape);
  Sight sight{static_cast<Mode>(mode),
              window,
              optional_array<ffi::S32>("first_visible", first_visible, {tokens}),
              optional_array<ffi::S32>("vacant", vacant, {rows.count, pools.shape.heads}),
              nullptr,
              nullptr,
              nullptr,
              nullptr};
  if (given(packed_count)) {
    const Shape by_head{rows.count, pools.shape.heads};
    sight.packed_first = array<ffi::S32>("packed.first", packed_first, by_head);
    sight.packed_count = array<ffi::S32>("packed.length", packed_count, by_head);
  }
  if (given(leader)) {
    require(sight.mode == Mode::kDecode, "shared pages", "need the decode mode");
    sight.leader = array<ffi::S32>("leader", leader, {rows.count});
    sight.shared_pages = array<ffi::S32>("shared pages", shared_pages, {rows.count});
  }
  const Plan plan(rows, pools.shape, group, sight,
                  array<ffi::PRED>("refused", *refused, {rows.count}));

  std::vector<bool> visits(tokens);
  for (const Visit& visit : plan.visits) visits[visit.token] = true;
  for (int64_t token = 0; token < tokens; ++token) {
    if (visits[token]) continue;
    out.clear(token * heads * dim, heads * dim);
    std::fill_n(lse + token * heads, heads, -kInfinity);
  }

  const Results results(out, lse, heads, dim, plan.parts);
  parallel_for(threads, plan.tasks.size(), 2 * plan.scores * dim, [&](int64_t index) {
    const Task& task = plan.tasks[index];
    auto visit_of = [&](int64_t line) { return plan.visits[(task.first_line + line) / group]; };
    auto head_of = [&](int64_t line) {
      return task.kv_head * group + (task.first_line + line) % group;
    };

    thread_local Scratch scratch;
    float* memory = scratch.floats(2 * task.lines * pitch);
    Lines lines{task.lines, dim, pitch, memory, memory + task.lines * pitch, {}, {}, {}, {}};
    std::fill_n(lines.top, kTileLines, kFloor);
    if (pitch != dim) std::fill_n(lines.queries, task.lines * pitch, 0.f);
    for (int64_t line = 0; line < task.lines; ++line) {
      const Visit visit = visit_of(line);
      q.get((visit.token * heads + head_of(line)) * dim, dim, lines.queries + line * pitch);
      if (pools.keys.is_mixed()) hadamard(lines.queries + line * pitch, dim);
      // Only ever narrowed, so that no vacancy leads outside the pages that the plan has checked.
      lines.lo[line] = std::max(visit.lo, task.first_held), lines.hi[line] = visit.hi;
    }

    const Blocks blocks{rows, pools.shape, task, *std::min_element(lines.lo, lines.lo + task.lines),
                        *std::max_element(lines.hi, lines.hi + task.lines)};
    if (task.one_query) {
      OneQuery(pools, bias, lines, scale).attend(blocks);
    } else if (task.lines <= kLanes) {
      attend_many<1>(blocks, pools, bias, lines, scale);
    } else {
      attend_many<2>(blocks, pools, bias, lines, scale);
    }
    for (int64_t line = 0; line < task.lines; ++line) {
      float* sums = lines.sums + line * pitch;
      if (pools.values.is_mixed()) hadamard(sums, dim);
      results.put(visit_of(line), head_of(line), sums, lines.top[line], lines.total[line]);
    }
  });
  parallel_for(threads, plan.merges.size() * heads, plan.parts * heads * dim,
               [&](int64_t index) { results.merge(plan.merges[index / heads], index % heads); });
}

}  // namespace paged
