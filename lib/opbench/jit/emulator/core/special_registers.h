// The special registers that keep their value while a block runs.
#pragma once
#include "state.h"

namespace ptx {

struct Thread {
  const Options& launch;
  Extent index, block;
  u32 warp, lane;
  u64 static_shared_bytes;
};

struct SpecialRegisterKind {
  string_view name;  // one that ends in a dot takes x, y or z
  u32 (*value)(const Thread&, int axis);
};

#define PTX_SPECIAL(name, value) {name, [](const Thread& t, int axis) { return u32(value); }}
constexpr SpecialRegisterKind kSpecialRegisters[] = {
    PTX_SPECIAL("%tid.", t.index[axis]),
    PTX_SPECIAL("%ntid.", t.launch.block[axis]),
    PTX_SPECIAL("%ctaid.", t.block[axis]),
    PTX_SPECIAL("%nctaid.", t.launch.grid[axis]),
    PTX_SPECIAL("%clusterid.", t.block[axis]),  // a cluster is one block
    PTX_SPECIAL("%nclusterid.", t.launch.grid[axis]),
    PTX_SPECIAL("%cluster_ctaid.", 0),
    PTX_SPECIAL("%cluster_nctaid.", 1),
    PTX_SPECIAL("%cluster_ctarank", 0),
    PTX_SPECIAL("%cluster_nctarank", 1),
    PTX_SPECIAL("%laneid", t.lane),
    PTX_SPECIAL("%warpid", t.warp),
    PTX_SPECIAL("%nwarpid", 64),
    PTX_SPECIAL("%smid", (t.block[0] + t.block[1] + t.block[2]) % t.launch.multiprocessors),
    PTX_SPECIAL("%nsmid", t.launch.multiprocessors),
    PTX_SPECIAL("%lanemask_eq", 1u << t.lane),
    PTX_SPECIAL("%lanemask_lt", (1u << t.lane) - 1),
    PTX_SPECIAL("%lanemask_le", (2u << t.lane) - 1),
    PTX_SPECIAL("%lanemask_gt", ~((2u << t.lane) - 1)),
    PTX_SPECIAL("%lanemask_ge", ~((1u << t.lane) - 1)),
    PTX_SPECIAL("%dynamic_smem_size", t.launch.dynamic_shared_bytes),
    PTX_SPECIAL("%total_smem_size", t.launch.dynamic_shared_bytes + t.static_shared_bytes),
    PTX_SPECIAL("%envreg1", t.launch.grid_workspace >> 32),
    PTX_SPECIAL("%envreg2", t.launch.grid_workspace),
};
#undef PTX_SPECIAL

// Three times its place in the table, plus its axis. -1 if there is none.
inline int find_special_register(string_view name) {
  for (const SpecialRegisterKind& kind : kSpecialRegisters) {
    const int index = 3 * (&kind - kSpecialRegisters);
    if (kind.name.back() != '.' && name == kind.name) return index;
    if (kind.name.back() == '.' && name.substr(0, name.size() - 1) == kind.name && name.back() >= 'x' &&
        name.back() <= 'z')
      return index + name.back() - 'x';
  }
  return -1;
}

inline void set_special_registers(Warp& warp) {
  const Launch& launch = *warp.launch;
  Thread thread{launch.options, {}, position(warp.block->index, launch.options.grid),
                warp.index,     0,  launch.kernel.shared_bytes};
  for (int lane : Lanes{warp.live}) {
    thread.index = position(warp.thread(lane), launch.options.block), thread.lane = lane;
    for (const SpecialRegister& each : launch.kernel.special_registers)
      warp.row(each.operand)[lane] = kSpecialRegisters[each.index / 3].value(thread, each.index % 3);
  }
}

}  // namespace ptx
