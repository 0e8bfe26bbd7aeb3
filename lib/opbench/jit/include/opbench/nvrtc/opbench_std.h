// The standard library for NVRTC: libcu++ under the name std.
#pragma once

#include <cuda/std/array>
#include <cuda/std/cmath>
#include <cuda/std/cstddef>
#include <cuda/std/cstdint>
#include <cuda/std/functional>
#include <cuda/std/limits>
#include <cuda/std/tuple>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
// <cuda/std/algorithm> is not public in every release.
#include <cuda/std/__algorithm/clamp.h>
#include <cuda/std/__algorithm/max.h>
#include <cuda/std/__algorithm/min.h>

namespace std {

using namespace ::cuda::std;

// CUDA's own functions, as under nvcc. The libcu++ of CUDA 12 has only some of them.
using ::abs, ::fabs, ::fabsf, ::fmax, ::fmaxf, ::fmin, ::fminf, ::fma, ::fmaf, ::fmod, ::fmodf;
using ::ceil, ::ceilf, ::floor, ::floorf, ::trunc, ::truncf, ::round, ::roundf, ::lround, ::llround;
using ::rint, ::rintf, ::lrint, ::llrint, ::nearbyint, ::nearbyintf, ::remainder, ::copysign, ::copysignf;
using ::exp, ::expf, ::exp2, ::exp2f, ::expm1, ::expm1f, ::ldexp, ::ldexpf, ::frexp, ::frexpf, ::modf;
using ::log, ::logf, ::log2, ::log2f, ::log10, ::log10f, ::log1p, ::log1pf;
using ::pow, ::powf, ::sqrt, ::sqrtf, ::cbrt, ::hypot, ::erf, ::erff, ::erfc, ::erfcf, ::lgamma, ::tgamma;
using ::sin, ::sinf, ::cos, ::cosf, ::tan, ::tanf, ::asin, ::acos, ::atan, ::atan2;
using ::sinh, ::cosh, ::tanh, ::tanhf, ::asinh, ::acosh, ::atanh, ::nextafter;
using ::memcpy, ::memset, ::printf;

}  // namespace std

// What `using namespace std` stands for. All of libcu++ would make calls such as isnan(x) ambiguous.
namespace opbench_std {
using std::array, std::pair, std::make_pair, std::numeric_limits, std::swap, std::clamp;
using std::is_same, std::is_same_v, std::conditional, std::conditional_t, std::enable_if, std::enable_if_t;
}  // namespace opbench_std
