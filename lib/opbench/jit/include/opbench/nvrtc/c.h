// The types and constants of the C library, which NVRTC lacks. 64-bit types are `long long`, as in NVIDIA's
// headers under NVRTC.
// Each has a line of its own, which is left out for a source that declares the name itself.
#pragma nv_diag_suppress 47  // libcu++ and the source may define these macros again

using int8_t = signed char;
using int16_t = short;
using int32_t = int;
using int64_t = long long;
using uint8_t = unsigned char;
using uint16_t = unsigned short;
using uint32_t = unsigned;
using uint64_t = unsigned long long;
using intptr_t = long long;
using uintptr_t = unsigned long long;
using intmax_t = long long;
using uintmax_t = unsigned long long;
using ssize_t = long;
using ushort = unsigned short;
using uint = unsigned;
using ulong = unsigned long;

#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-2147483647 - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-9223372036854775807LL - 1)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL
#define SIZE_MAX 18446744073709551615UL
#define INT32_C(value) value
#define UINT32_C(value) value##U
#define INT64_C(value) value##LL
#define UINT64_C(value) value##ULL

#define CHAR_BIT 8
#define SCHAR_MIN (-128)
#define SCHAR_MAX 127
#define UCHAR_MAX 255
#define SHRT_MIN (-32768)
#define SHRT_MAX 32767
#define USHRT_MAX 65535
#define INT_MIN (-2147483647 - 1)
#define INT_MAX 2147483647
#define UINT_MAX 4294967295U
#define LONG_MIN (-9223372036854775807L - 1)
#define LONG_MAX 9223372036854775807L
#define ULONG_MAX 18446744073709551615UL
#define LLONG_MIN (-9223372036854775807LL - 1)
#define LLONG_MAX 9223372036854775807LL
#define ULLONG_MAX 18446744073709551615ULL
#define RAND_MAX 2147483647

#define FLT_MANT_DIG 24
#define FLT_EPSILON 0x1p-23f
#define FLT_MIN 0x1p-126f
#define FLT_MAX 0x1.fffffep127f
#define DBL_MANT_DIG 53
#define DBL_EPSILON 0x1p-52
#define DBL_MIN 0x1p-1022
#define DBL_MAX 0x1.fffffffffffffp1023

#define INFINITY (__builtin_bit_cast(float, 0x7f800000))
#define NAN (__builtin_bit_cast(float, 0x7fc00000))
#define HUGE_VALF (__builtin_bit_cast(float, 0x7f800000))
#define HUGE_VAL (__builtin_bit_cast(double, 0x7ff0000000000000))
#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#define offsetof(type, member) ((size_t)__INTADDR__(&((type*)0)->member))
#define CUDA_VERSION (__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10)

// Integer and mixed arguments are computed in double, as <cmath> has it. An exact overload is preferred.
namespace opbench_math {
template <bool> struct Double {};
template <> struct Double<true> { using type = double; };
template <class A, class B = A> using Result = typename Double<!__is_class(A) && !__is_class(B)>::type;
}  // namespace opbench_math

template <class T> opbench_math::Result<T> sqrt(T x) { return sqrt(double(x)); }
template <class T> opbench_math::Result<T> exp(T x) { return exp(double(x)); }
template <class T> opbench_math::Result<T> log(T x) { return log(double(x)); }
template <class T> opbench_math::Result<T> log2(T x) { return log2(double(x)); }
template <class T> opbench_math::Result<T> ceil(T x) { return ceil(double(x)); }
template <class T> opbench_math::Result<T> floor(T x) { return floor(double(x)); }
template <class A, class B> opbench_math::Result<A, B> pow(A a, B b) { return pow(double(a), double(b)); }
template <class A, class B> opbench_math::Result<A, B> fmax(A a, B b) { return fmax(double(a), double(b)); }
template <class A, class B> opbench_math::Result<A, B> fmin(A a, B b) { return fmin(double(a), double(b)); }
