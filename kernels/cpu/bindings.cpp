// The kernels as a Python module. bindings/ checks every shape and index, so the kernels themselves check nothing.
#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#include "bindings/attention.h"
#include "bindings/batch.h"
#include "bindings/delta_net.h"
#include "bindings/low_rank.h"
#include "bindings/matrices.h"
#include "bindings/rowwise.h"
#include "bindings/sampling.h"
#include "roofline.h"

namespace ISA {

// The builds besides the portable one that this CPU can run, fastest first.
std::vector<std::string> cpu_features() {
  std::vector<std::string> features;
#if defined(__x86_64__)
  unsigned eax, ebx, ecx, edx;
  bool bf16 = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax & 1 << 5);
  bool avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (avx512) features.push_back("avx512");
  // On Intel's cores VDPBF16PS takes longer than the two FMAs that it stands for.
  if (avx512 && bf16) features.insert(__builtin_cpu_is("intel") ? features.end() : features.begin(), "avx512-bf16");
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) features.push_back("avx2");
#elif defined(__aarch64__)
#ifdef HWCAP2_BF16
  if (getauxval(AT_HWCAP2) & HWCAP2_BF16) features.push_back("neon-bf16");
#endif
  features.push_back("neon");
#endif
  return features;
}

template <class T>
void bind_typed(nb::module_ m) {
  bind_linear<T>(m);
  bind_experts<T>(m);
  bind_per_head<T>(m);
  bind_low_rank<T>(m);
  bind_attention<T>(m);
  bind_latent_attention<T>(m);
}

void bind(nb::module_ m) {
  nb::set_leak_warnings(false);  // a trainer may well hold its layers until Python exits
  m.def("cpu_features", cpu_features);
  m.def("call_in_default_mode", [](nb::callable function) { return function(); }, IN_DEFAULT_MODE);
  nb::class_<Context>(m, "Context").def("__init__", [](Context* self, int threads, bool compressed) {
    require(threads > 0, "threads must be positive");
    new (self) Context(threads, compressed);
  });
  bind_activations(m);
  bind_batch(m);
  bind_routes(m);
  m.def("rotations", rotations);
  bind_typed<float>(m.def_submodule("float32"));
  bind_typed<bfloat16>(m.def_submodule("bfloat16"));
  bind_delta_net(m);
  bind_norm(m);
  bind_sampling(m);
  m.def("peak_arithmetic", [](Context& context, bool pairs) { return peak_arithmetic(context.pool, pairs); });
  m.def("peak_reading", [](Context& context, size_t bytes) { return peak_reading(context.pool, bytes); });
}

}  // namespace ISA

#define DEFINE_MODULE(name) NB_MODULE(name, m)
DEFINE_MODULE(MODULE_NAME) { ISA::bind(m); }
