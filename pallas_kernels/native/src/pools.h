// The pools of keys and values, as plain floats or as codes with scales.
#pragma once

#include "rows.h"
#include "scaled.h"

namespace paged {

// A run of each vector's numbers that has one type and one scale: all of them, or half in int4.
template <typename T>
struct Part {
  const T* data;
  const uint32_t* scales;  // Null for plain floats.
  int64_t first, count;    // Its place in a vector. Each vector takes `count` elements of `data`.

  const T* at(int64_t vector) const { return data + vector * count; }
  Vec scales_of(Bits words) const { return scales_in(words, kIsNibble<T>, first > 0); }
};

class Pool {
 public:
  // `scales` is null for plain floats. Their dtype and that of the codes say which codes they are.
  Pool(const char* name, Buffer codes, const Buffer* scales, PoolShape shape) : dim_(shape.dim) {
    const int64_t pages = shape.layers * shape.pages;
    const Shape vectors{pages, shape.heads, shape.page_size};
    if (scales && scales->element_type() == ffi::U32) {
      kind_ = Kind::kInt4, scales_ = array<ffi::U32>(name, *scales, vectors);
      numbers_.data = array<ffi::U8>(name, codes, {pages, shape.heads, shape.page_size, dim_ / 2});
      nibbles_ = 1;
      return;
    }
    if (scales) scales_ = reinterpret_cast<uint32_t*>(array<ffi::F32>(name, *scales, vectors));
    const Shape whole{pages, shape.heads, shape.page_size, dim_};
    if (scales && codes.element_type() == ffi::S8) {
      kind_ = Kind::kInt8, numbers_.data = array<ffi::S8>(name, codes, whole), nibbles_ = 2;
      return;
    }
    numbers_ = numbers(name, codes, whole), nibbles_ = 2 * numbers_.item_bytes();
    require(!scales || numbers_.format == Format::kFloat8, name, "has the wrong dtype");
  }

  bool is_mixed() const { return kind_ != Kind::kFloats; }
  bool has_halves() const { return kind_ == Kind::kInt4; }
  int64_t vector_bytes() const { return byte_of(dim_); }
  uint8_t* address(int64_t vector) const {
    return static_cast<uint8_t*>(numbers_.data) + vector * vector_bytes();
  }
  // Where about the `d`-th of a vector's numbers lies in it, for asking for its bytes in turn.
  int64_t byte_of(int64_t d) const { return d * nibbles_ >> 1; }
  const uint32_t* scales() const { return scales_; }

  // Calls `body` with each `Part`, in order.
  template <typename F>
  INLINE void each_part(F&& body) const {
    if (kind_ == Kind::kInt4) {
      body(part<Nibble<0>>(0, dim_ / 2));
      body(part<Nibble<1>>(dim_ / 2, dim_ / 2));
    } else if (kind_ == Kind::kInt8) {
      body(part<Int8>(0, dim_));
    } else {
      with_type(numbers_.format, [&](auto x) { body(part<decltype(x)>(0, dim_)); });
    }
  }

  // Stores a vector that is padded with zeros to `Pools::pitch`, and may change it.
  void set(int64_t vector, float* x) const {
    if (!scales_) return numbers_.set(vector * dim_, dim_, x);
    const auto encode = kind_ == Kind::kInt4   ? encode_int4
                        : kind_ == Kind::kInt8 ? encode_int8
                                               : encode_fp8;
    scales_[vector] = encode(x, dim_, address(vector));
  }

 private:
  enum class Kind { kFloats, kInt8, kInt4 };

  template <typename T>
  Part<T> part(int64_t first, int64_t count) const {
    return {static_cast<const T*>(numbers_.data), scales_, first, count};
  }

  Kind kind_ = Kind::kFloats;
  Numbers numbers_ = {};
  uint32_t* scales_ = nullptr;
  int64_t dim_, nibbles_;  // In each number.
};

struct Pools {
  // `arrays` are K, V and two that are empty, or else the codes and scales of K and then of V.
  Pools(const Buffer (&arrays)[4], int64_t dim, Buffer layer, int64_t layers)
      : shape(shape_of(arrays[0], dim, layer, layers)),
        keys("k_pool", arrays[0], given(arrays[2]) ? &arrays[1] : nullptr, shape),
        values("v_pool", arrays[given(arrays[2]) ? 2 : 1], given(arrays[2]) ? &arrays[3] : nullptr,
               shape) {}

  // The floats to keep for a head, so that every part can be read and written in whole tiles.
  int64_t pitch() const {
    const bool has_halves = keys.has_halves() || values.has_halves();
    return round_up(has_halves ? shape.dim / 2 + round_up(shape.dim / 2, 16) : shape.dim, 16);
  }

  const PoolShape shape;
  const Pool keys, values;

 private:
  static PoolShape shape_of(Buffer pool, int64_t dim, Buffer layer, int64_t layers) {
    const int64_t pages = extent("k_pool", pool, 0);
    require(layers > 0 && pages % layers == 0, "the layers", "must divide the pages");
    require(dim % 2 == 0, "q", "must have an even head dim");
    const int32_t* index = optional_array<ffi::S32>("the layer", layer, {});
    return {layers,
            pages / layers,
            extent("k_pool", pool, 1),
            extent("k_pool", pool, 2),
            dim,
            std::clamp<int64_t>(index ? *index : 0, 0, layers - 1)};
  }
};

}  // namespace paged
