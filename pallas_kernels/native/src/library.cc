// What the shared library exports. It is built once for each instruction set; see build.py.

#include "attention.h"
#include "convolve.h"
#include "delta_rule.h"
#include "grouped.h"
#include "matmul.h"
#include "prep.h"
#include "select.h"

namespace {

using namespace paged;

template <int Count, typename Binding>
auto with_buffers(Binding&& binding) {
  if constexpr (Count == 1) {
    return std::move(binding).template Arg<Buffer>();
  } else {
    return with_buffers<Count - 1>(std::move(binding).template Arg<Buffer>());
  }
}

template <int Buffers>
auto taking() {
  return with_buffers<Buffers>(ffi::Ffi::Bind().Ctx<ffi::ThreadPool>());
}

}  // namespace

#pragma GCC visibility push(default)

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_prep, reporting_errors<prep>,
                              taking<18>()
                                  .Attr<int32_t>("layers")
                                  .Attr<bool>("v_norm")
                                  .Attr<float>("eps")
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_attention, reporting_errors<attention>,
                              taking<18>()
                                  .Attr<int32_t>("layers")
                                  .Attr<float>("scale")
                                  .Attr<int32_t>("window")
                                  .Attr<int32_t>("mode")
                                  .Ret<Buffer>()
                                  .Ret<Buffer>()
                                  .Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_best_pages, reporting_errors<best_pages>,
                              taking<6>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    paged_matmul, reporting_errors<matmul>,
    taking<1>().RemainingArgs().Attr<ffi::Span<const int32_t>>("kinds").RemainingRets());

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_grouped_matmul, reporting_errors<grouped_matmul>,
                              taking<3>().Attr<int32_t>("kind").Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_convolve, reporting_errors<convolve>,
                              taking<6>().Ret<Buffer>().Ret<Buffer>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(paged_delta_rule, reporting_errors<delta_rule>,
                              taking<9>().Attr<bool>("decode").Ret<Buffer>().Ret<Buffer>());

// How many of build.py's instruction sets this CPU runs. Only the baseline build is safe to ask.
extern "C" int paged_instruction_sets() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which older compilers cannot ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 1;
  if (!__builtin_cpu_supports("avx512vl") || !__builtin_cpu_supports("avx512bw")) return 2;
  if (!__builtin_cpu_supports("avx512vnni")) return 3;
  return __builtin_cpu_supports("avx512bf16") ? 5 : 4;
#else
  return 1;
#endif
}

// Whether this build's matmuls take bfloat16 activations as they are.
extern "C" int paged_multiplies_bfloat16() { return kMultipliesBFloat16; }

#pragma GCC visibility pop
