// The table of opcodes. One that is absent, like a modifier that its decoder does not take, is unsupported.
#pragma once
#include "instructions/async.h"
#include "instructions/atomic.h"
#include "instructions/comparison.h"
#include "instructions/conversion.h"
#include "instructions/matrix.h"
#include "instructions/system_calls.h"
#include "instructions/warp.h"

namespace ptx {

using Decode = void (*)(Form&);

struct Opcodes {
  string_view names;
  Decode any, for_floats = nullptr, for_halves = nullptr;
};

constexpr Opcodes kOpcodes[] = {
    {"mov", bits::decode_mov},
    {"add sub", integer::decode_add, floating::decode_arithmetic, half::decode_arithmetic},
    {"mul", integer::decode_multiply, floating::decode_arithmetic, half::decode_arithmetic},
    {"ld ldu", memory::decode_load},
    {"st", memory::decode_store},
    {"cvt", conversion::decode_cvt},
    {"fma", nullptr, floating::decode_arithmetic, half::decode_arithmetic},
    {"setp", comparison::decode_setp},
    {"selp slct", comparison::decode_select},
    {"and or xor not cnot", bits::decode_logic},
    {"shl shr", bits::decode_shift},
    {"mad", integer::decode_multiply, floating::decode_arithmetic},
    {"min max", integer::decode_extreme, floating::decode_extreme, half::decode_extreme},
    {"div", integer::decode_divide, floating::decode_divide},
    {"rem", integer::decode_divide},
    {"rcp", nullptr, floating::decode_divide},
    {"abs neg", integer::decode_sign, floating::decode_sign, half::decode_sign},
    {"ex2 tanh", nullptr, floating::decode_function, half::decode_function},
    {"sqrt rsqrt lg2 sin cos", nullptr, floating::decode_function},
    {"copysign", floating::decode_copysign},
    {"testp", floating::decode_testp},
    {"set", comparison::decode_set},
    {"addc subc", integer::decode_add},
    {"madc", integer::decode_multiply},
    {"mul24 mad24", integer::decode_multiply_24},
    {"sad", integer::decode_sad},
    {"vabsdiff2 vabsdiff4", integer::decode_distances},
    {"dp4a dp2a", integer::decode_dot_product},
    {"shf", bits::decode_funnel_shift},
    {"popc clz brev", bits::decode_count},
    {"bfind", bits::decode_bfind},
    {"bfe", bits::decode_bfe},
    {"bfi", bits::decode_bfi},
    {"bmsk szext", bits::decode_mask},
    {"lop3 prmt fns", bits::decode_three_words},
    {"cvta", memory::decode_cvta},
    {"isspacep", memory::decode_isspacep},
    {"prefetch prefetchu", memory::decode_prefetch},
    {"createpolicy", memory::decode_createpolicy},
    {"fence membar", memory::decode_fence},
    {"atom red", atomic::decode},
    {"cp", async::decode_copy},
    {"mbarrier", async::decode_mbarrier},
    {"bar barrier", warp_wide::decode_barrier},
    {"shfl", warp_wide::decode_shuffle},
    {"vote", warp_wide::decode_vote},
    {"match", warp_wide::decode_match},
    {"redux", warp_wide::decode_reduce},
    {"elect", warp_wide::decode_elect},
    {"activemask", warp_wide::decode_active_mask},
    {"mma", matrix::decode_mma},
    {"wmma", matrix::decode_wmma},
    {"ldmatrix stmatrix movmatrix", matrix::decode_tiles},
    {"trap", system_calls::decode_trap},
    {"nanosleep", system_calls::decode_sleep},
    {"griddepcontrol", system_calls::decode_grid_dependency},
};

inline void decode_opcode(Form& f) {
  for (const Opcodes& row : kOpcodes) {
    if (index_among(f.opcode, row.names) < 0) continue;
    const Decode decode = row.for_floats && f.has("f32 f64")      ? row.for_floats
                          : row.for_halves && f.has(half::kTypes) ? row.for_halves
                                                                  : row.any;
    if (decode) return decode(f);
  }
  f.refuse();
}

}  // namespace ptx
