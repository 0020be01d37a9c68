// The floating-point mode that the kernels run in, whatever their caller's is.
#pragma once

#include <cfenv>

#include "isa.h"

namespace ISA {

// While one lives, its thread rounds to nearest, keeps denormals and traps nothing. Then the old mode is back.
class DefaultFloatMode {
#if defined(__x86_64__)  // where fesetenv would also reload the x87's state, at ten times the cost
 public:
  DefaultFloatMode() : callers_(_mm_getcsr()) { _mm_setcsr(_MM_MASK_MASK); }
  ~DefaultFloatMode() { _mm_setcsr(callers_); }

 private:
  unsigned callers_;
#else
 public:
  DefaultFloatMode() {
    std::fegetenv(&callers_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~DefaultFloatMode() { std::fesetenv(&callers_); }

 private:
  std::fenv_t callers_;
#endif
};

}  // namespace ISA
