// atom and red.
#pragma once
#include "floating.h"
#include "memory.h"

namespace ptx::atomic {

enum Operation : u8 { kAdd, kAnd, kOr, kXor, kExchange, kIncrement, kDecrement, kSwapIfEqual, kMinimum, kMaximum };
enum Kind : u8 { kUnsigned, kSigned, kSingle, kDouble, kHalves, kBrains };

template <const Format& F> u32 update_halves(Operation operation, u32 old, u32 b) {
  u32 result = 0;
  for (int shift : {0, 16}) {
    const u32 x = old >> shift, y = b >> shift;
    const float extreme = floating::extreme(widen<F>(x), widen<F>(y), operation == kMaximum, false);
    result |=
        (operation == kAdd ? fused_half<F>(x, narrow<F>(1, kNearest, false), y) : narrow<F>(extreme, kNearest, false))
        << shift;
  }
  return result;
}

// What memory holds afterwards. The operands are zero-extended from `bits` bits.
inline u64 update(Operation operation, Kind kind, int bits, bool is_global, u64 old, u64 b, u64 c) {
  if (kind == kDouble) return bit_cast<u64>(bit_cast<double>(old) + bit_cast<double>(b));
  if (kind == kSingle) {  // subnormal values are flushed in global memory alone
    const float x = bit_cast<float>(u32(old)), y = bit_cast<float>(u32(b));
    return bit_cast<u32>(is_global ? floating::flushed<floating::add<float>>(x, y) : floating::add(x, y));
  }
  if (kind == kHalves) return update_halves<kHalf>(operation, old, b);
  if (kind == kBrains) return update_halves<kBrain>(operation, old, b);
  const u64 sign = u64(kind == kSigned) << (bits - 1);
  switch (operation) {
    case kAdd: return old + b;
    case kAnd: return old & b;
    case kOr: return old | b;
    case kXor: return old ^ b;
    case kExchange: return b;
    case kIncrement: return old >= b ? 0 : old + 1;
    case kDecrement: return !old || old > b ? b : old - 1;
    case kSwapIfEqual: return old == b ? c : old;
    default: return ((old ^ sign) < (b ^ sign)) == (operation == kMinimum) ? old : b;
  }
}

inline Operation operation_of(const Instruction& instruction) { return Operation(instruction.mode[1]); }

inline void run_one(Warp& warp, const Instruction& instruction, int lane) {
  const u32 count = instruction.mode[3], bytes = instruction.bytes, size = count * bytes;
  const Place place = locate(warp, lane, instruction.space, address_of(warp, instruction, lane), size, true);
  const u32 unwritten = place.shadow && place.space == Space::kShared ? undefined_in_shared(warp, place, size) : 0;
  const u64 mask = ~u64(0) >> (64 - 8 * bytes);
  char values[memory::kMostBytes];
  u64 old[8] = {};
  u32 origins[8];
  for (u32 i = 0; i < count; ++i) {
    std::memcpy(&old[i], place.data + i * bytes, bytes);
    const u64 b = warp.get(instruction.input(1 + i), lane) & mask,
              c = warp.get(instruction.operands.back(), lane) & mask;
    const u64 next = update(operation_of(instruction), Kind(instruction.mode[2]), 8 * bytes,
                            place.space == Space::kGlobal, old[i], b, c);
    std::memcpy(values + i * bytes, &next, bytes);
    origins[i] = unwritten && operation_of(instruction) != kExchange
                     ? unwritten
                     : memory::origin_of(warp, instruction.input(1 + i), lane);
  }
  if (instruction.acquires) acquire(warp, place.data);
  const u64 idle_polls = warp.launch->idle_polls;
  const bool changes = std::memcmp(values, place.data, size);
  memory::write(warp, lane, place, values, size, true, origins, count);
  if (!changes) warp.launch->idle_polls = idle_polls;
  if (instruction.releases && changes) release(warp, place.data);
  for (u32 i = 0; i < instruction.outputs; ++i) {
    warp.set(instruction.operands[i], lane, old[i]);
    set_mark(warp, instruction.operands[i], 1u << lane, {unwritten ? ~0u : 0, unwritten});
  }
}

inline void run(Warp& warp, const Instruction& instruction) {
  if (instruction.fences) fence(warp, instruction.mode[0]);
  for (int lane : Lanes{warp.active}) run_one(warp, instruction, lane);
  if (instruction.acquires) memory::note_poll(warp, instruction);
}

inline void decode(Form& f) {
  constexpr string_view kTypes[] = {"u32 s32 u64 s64 f32 f64 f16 f16x2 bf16 bf16x2",
                                    "b32 b64",
                                    "b32 b64",
                                    "b32 b64",
                                    "b32 b64",
                                    "u32",
                                    "u32",
                                    "b16 b32 b64",
                                    "u32 s32 u64 s64 f16 f16x2 bf16 bf16x2",
                                    "u32 s32 u64 s64 f16 f16x2 bf16 bf16x2"};
  const auto operation = Operation(f.required("add and or xor exch inc dec cas min max"));
  const Type type = f.type(kTypes[operation]);
  const Kind kind = type.kind == 'h' ? (type.name[0] == 'b' ? kBrains : kHalves)
                    : type == "f32"  ? kSingle
                    : type == "f64"  ? kDouble
                                     : Kind(type.is_signed());
  if (type.kind == 'h') f.required("noftz");
  const bool fences = f.optional("relaxed acquire release acq_rel") >= 2, is_device_wide = memory::take_scope(f);
  const size_t first = f.opcode == "atom", count = memory::take_vector(f, type);
  memory::take_cache_hints(f, first + 2);
  const Form::Address at = f.address(first, memory::take_space(f));
  if (at.space > Space::kShared) f.refuse();
  vector<Operand> outputs, inputs;
  for (const Term* item : f.items(first + 1, count)) inputs.push_back(f.input(*item, type));
  if (operation == kSwapIfEqual) inputs.push_back(f.input(first + 2, type));
  if (first)
    for (const Term* item : f.items(0, count)) outputs.push_back(f.output(*item, type));
  Instruction& made = memory::emit_access(f, run, Flow::kAtomic, at, outputs, inputs, type.bits / 8);
  made.mode = {is_device_wide, operation, kind, u8(count)};
  made.is_strong = true, made.fences = fences;
  made.releases = kind <= kSigned, made.acquires = made.releases && first;  // sums of floats are data, and never flags
}

}  // namespace ptx::atomic
