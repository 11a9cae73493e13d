// XLA's buffers as checked arrays. Python has made the same checks with better messages, but
// memory safety must not depend on the caller.
#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include "formats.h"
#include "xla/ffi/api/ffi.h"

namespace paged {

namespace ffi = xla::ffi;
using Buffer = ffi::AnyBuffer;
using Output = ffi::Result<ffi::AnyBuffer>;
using Shape = std::initializer_list<int64_t>;

inline void require(bool holds, const char* name, const char* fault) {
  if (!holds) throw std::invalid_argument(std::string(name) + " " + fault);
}

// An operand that may be left out comes as an empty array.
inline bool given(Buffer x) { return x.element_count() > 0; }

inline int64_t extent(const char* name, Buffer x, size_t axis) {
  require(axis < x.dimensions().size(), name, "has too few axes");
  require(x.dimensions()[axis] > 0, name, "has an empty axis");
  return x.dimensions()[axis];
}

inline void* shaped(const char* name, Buffer x, Shape shape) {
  const auto actual = x.dimensions();
  require(std::equal(shape.begin(), shape.end(), actual.begin(), actual.end()), name,
          "has the wrong shape");
  return x.untyped_data();
}

template <ffi::DataType Type>
auto* array(const char* name, Buffer x, Shape shape) {
  require(x.element_type() == Type, name, "has the wrong dtype");
  return static_cast<ffi::NativeType<Type>*>(shaped(name, x, shape));
}

template <ffi::DataType Type>
auto* optional_array(const char* name, Buffer x, Shape shape) {
  return given(x) ? array<Type>(name, x, shape) : nullptr;
}

inline Numbers numbers(const char* name, Buffer x, Shape shape) {
  void* data = shaped(name, x, shape);
  switch (x.element_type()) {
    case ffi::F32:
      return {data, Format::kFloat32};
    case ffi::BF16:
      return {data, Format::kBFloat16};
    case ffi::F16:
      return {data, Format::kFloat16};
    default:
      require(x.element_type() == ffi::F8E4M3FN || x.element_type() == ffi::U8, name,
              "has the wrong dtype");
      return {data, Format::kFloat8};
  }
}

// An exception must not cross into XLA.
template <auto Kernel>
constexpr auto reporting_errors = [](auto... operands) -> ffi::Error {
  try {
    Kernel(std::move(operands)...);
    return ffi::Error::Success();
  } catch (const std::bad_alloc&) {
    return ffi::Error(ffi::ErrorCode::kResourceExhausted, "a native kernel ran out of memory");
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(error.what());
  }
};

}  // namespace paged
