// Tensor cores: mma, wmma, and the moves of their fragments.
//
// A fragment is a list of registers. Each register of a warp holds a tile of 8 rows: lane 4r + c has `per` elements of
// row r, from column c * per. Tiles go down the rows first. B is held transposed, and accumulators hold pairs.
// Products are summed in float32, in the order of k: the manual leaves order and rounding to the machine.
#pragma once
#include "../numbers.h"
#include "memory.h"

namespace ptx::matrix {

enum Element : u8 { kF16, kBF16, kTF32, kE4M3Byte, kE5M2Byte, kS8, kU8, kS4, kU4, kF64, kF32, kS32 };
constexpr string_view kElements = "f16 bf16 tf32 e4m3 e5m2 s8 u8 s4 u4 f64 f32 s32";
constexpr int kBits[] = {16, 16, 32, 8, 8, 8, 8, 4, 4, 64, 32, 32};

struct Fragment {
  Element element;
  int rows, columns;
  bool is_accumulator;

  int bits() const { return kBits[element]; }
  int in_register() const { return std::max(32 / bits(), 1); }
  int per() const { return is_accumulator ? 2 : in_register(); }
  int elements() const { return rows * columns / kLanes; }  // of a lane
  int registers() const { return elements() / in_register(); }
  int row(int index, int lane) const { return index / per() % (rows / 8) * 8 + lane / 4; }
  int column(int index, int lane) const { return (index / per() / (rows / 8) * 4 + lane % 4) * per() + index % per(); }
};

// Element `index` of every lane.
template <class T>
void unpack(const Warp& warp, const Fragment& fragment, const Operand* registers, int index, T (&values)[kLanes]) {
  const Operand source = registers[index / fragment.in_register()];
  const u32 *row = warp.row(source), bits = fragment.bits(), shift = index % fragment.in_register() * bits;
  const auto each = [&](auto convert) {
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = convert(row[lane] >> shift);
  };
  if constexpr (std::is_same_v<T, double>) {
    std::copy_n(warp.row<double>(source), kLanes, values);
  } else if constexpr (std::is_same_v<T, s64>) {
    const bool is_signed = fragment.element != kU8 && fragment.element != kU4;
    each([&](u32 word) { return integer::field(word, 0, bits, is_signed); });
  } else {
    switch (fragment.element) {
      case kF16: return each([](u32 word) { return widen<kHalf>(word); });
      case kBF16: return each([](u32 word) { return widen<kBrain>(word); });
      case kE4M3Byte: return each([](u32 word) { return widen<kE4M3>(word); });
      case kE5M2Byte: return each([](u32 word) { return widen<kE5M2>(word); });
      case kTF32: return each([](u32 word) { return bit_cast<float>(word & ~0x1fffu); });
      default: return each([](u32 word) { return bit_cast<float>(word); });
    }
  }
}

// A fragment as a matrix with these strides.
template <class T>
void to_matrix(const Warp& warp, const Fragment& fragment, const Operand* registers, T* matrix, int down, int across) {
  for (int index = 0; index < fragment.elements(); ++index) {
    T values[kLanes];
    unpack(warp, fragment, registers, index, values);
    T* tile = matrix + fragment.row(index, 0) * down + fragment.column(index, 0) * across;
    const int step = fragment.per() * across;
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; ++lane) tile[lane / 4 * down + lane % 4 * step] = values[lane];
  }
}

struct Shape {
  int m, n, k;
};

struct Product {
  Fragment d, a, b, c;
};

// A product's instruction has its shape in `offset`, and in `mode` the elements of d, a, b and c, then .satfinite.
inline Product product_of(const Instruction& instruction) {
  const int m = instruction.offset & 255, n = instruction.offset >> 8 & 255, k = instruction.offset >> 16;
  const auto element = [&](int i) { return Element(instruction.mode[i]); };
  return {{element(0), m, n, true}, {element(1), m, k, false}, {element(2), n, k, false}, {element(3), m, n, true}};
}

// Where an input is undefined, so is each result that came out as NaN, which is what unwritten shared memory holds.
inline void mark_product(Warp& warp, const Instruction& instruction, const Mask* is_nan) {
  u32 origin = 0;
  for (size_t i = 0; i < instruction.inputs(); ++i)
    if (const Mark mark = mark_of(warp, instruction.input(i)); mark.lanes) origin = mark.origin;
  for (int i = 0; i < instruction.outputs; ++i)
    set_mark(warp, instruction.operands[i], warp.active, {origin ? is_nan[i] : 0, origin});
}

template <class T> void run_product(Warp& warp, const Instruction& instruction) {
  const auto [d, a, b, c] = product_of(instruction);
  const int m = d.rows, n = d.columns, k = a.columns;
  T left[1024], right[1024], sums[256];
  const Operand* inputs = &instruction.input(0);
  to_matrix(warp, a, inputs, left, k, 1);
  to_matrix(warp, b, inputs + a.registers(), right, 1, n);
  to_matrix(warp, c, inputs + a.registers() + b.registers(), sums, n, 1);
  typedef T Eight __attribute__((vector_size(8 * sizeof(T)), aligned(sizeof(T))));
  for (int top = 0; top < m; top += 8) {
    for (int start = 0; start < n; start += 8) {
      Eight tile[8];
      for (int row = 0; row < 8; ++row) tile[row] = *reinterpret_cast<Eight*>(sums + (top + row) * n + start);
      for (int i = 0; i < k; ++i) {
        const Eight factors = *reinterpret_cast<Eight*>(right + i * n + start);
#pragma GCC unroll 8
        for (int row = 0; row < 8; ++row) {
          const T factor = left[(top + row) * k + i];
          if constexpr (std::is_same_v<T, double>)
            for (int j = 0; j < 8; ++j) tile[row][j] = std::fma(factor, factors[j], tile[row][j]);
          else tile[row] += factor * factors;
        }
      }
      for (int row = 0; row < 8; ++row) *reinterpret_cast<Eight*>(sums + (top + row) * n + start) = tile[row];
    }
  }
  Mask is_nan[8] = {};
  for (int index = 0; index < d.elements(); ++index) {
    const T* tile = sums + d.row(index, 0) * n + d.column(index, 0);
    const Operand output = instruction.operands[index / d.in_register()];
    T values[kLanes];
#pragma GCC unroll 32
    for (int lane = 0; lane < kLanes; ++lane) values[lane] = tile[lane / 4 * n + lane % 4 * 2];
    u32* row = warp.row(output);
    if constexpr (std::is_same_v<T, s64>) {
      for (int lane = 0; lane < kLanes; ++lane)
        row[lane] = instruction.mode[4] ? std::clamp<s64>(values[lane], INT32_MIN, INT32_MAX) : values[lane];
    } else if (d.element != kF16) {
      for (int lane = 0; lane < kLanes; ++lane) warp.row<T>(output)[lane] = canonical(values[lane]);
    } else {
      for (int lane = 0; lane < kLanes; ++lane)
        row[lane] = (index % 2 ? row[lane] : 0) | narrow<kHalf>(values[lane], kNearest, false) << index % 2 * 16;
    }
    for (int lane = 0; warp.block->has_undefined && lane < kLanes; ++lane)
      is_nan[index / d.in_register()] |= Mask(values[lane] != values[lane]) << lane;
  }
  if (warp.block->has_undefined) mark_product(warp, instruction, is_nan);
}

inline Shape take_shape(Form& f) {
  constexpr Shape kShapes[] = {{16, 8, 4}, {16, 8, 8}, {16, 8, 16}, {16, 8, 32},  {16, 8, 64}, {8, 8, 4},
                               {8, 8, 16}, {8, 8, 32}, {16, 16, 8}, {16, 16, 16}, {8, 32, 16}, {32, 8, 16}};
  return kShapes[f.required(
      "m16n8k4 m16n8k8 m16n8k16 m16n8k32 m16n8k64 m8n8k4 m8n8k16 m8n8k32 m16n16k8 m16n16k16 m8n32k16 m32n8k16")];
}

// The registers of a fragment. wmma gives float16 operands eight, whatever the shape, and repeats elements to fill
// them.
inline vector<Operand> registers_of(Form& f, size_t operand, const Fragment& fragment, bool is_output) {
  if (fragment.columns % (4 * fragment.per())) f.refuse();
  const bool repeats = f.opcode == "wmma" && fragment.element == kF16 && !fragment.is_accumulator;
  const Type type = fragment.element == kF64 ? kB64 : kB32;
  vector<Operand> all;
  for (const Term* item : f.items(operand, repeats ? 8 : fragment.registers()))
    all.push_back(is_output ? f.output(*item, type) : f.input(*item, type));
  if (!is_output) all.resize(fragment.registers());
  return all;
}

inline void emit_product(Form& f, Shape shape, std::array<int, 4> elements) {  // of d, a, b and c
  Instruction probe;
  probe.offset = shape.m | shape.n << 8 | shape.k << 16;
  const bool is_integer = elements[0] == kS32, is_double = elements[0] == kF64;
  probe.mode = {u8(elements[0]), u8(elements[1]), u8(elements[2]), u8(elements[3]), is_integer && f.take("satfinite")};
  const auto [d, a, b, c] = product_of(probe);
  for (const Fragment& each : {d, a, b, c}) {
    const bool is_whole = (each.element >= kS8 && each.element <= kU4) || each.element == kS32;
    const bool may_accumulate = each.element == kF16 || each.element >= kF64,
               may_multiply = each.element <= kF64 && each.bits() == a.bits();
    if (is_whole != is_integer || (each.element == kF64) != is_double ||
        !(each.is_accumulator ? may_accumulate : may_multiply))
      f.refuse();
  }
  if (is_double) f.take("rn");
  vector<Operand> inputs;
  for (size_t i = 1; i < 4; ++i)
    for (Operand each : registers_of(f, i, i == 1 ? a : i == 2 ? b : c, false)) inputs.push_back(each);
  inputs.push_back(f.constant(~0u));
  const Handler run = is_integer ? run_product<s64> : is_double ? run_product<double> : run_product<float>;
  Instruction& made = f.emit(run, Flow::kCollective, registers_of(f, 0, d, true), inputs);
  made.offset = probe.offset, made.mode = probe.mode, made.undefined = Undefined::kByHandler;
}

inline void decode_mma(Form& f) {
  f.required("sync"), f.required("aligned");
  if (f.required("row col") != 0 || f.required("row col") != 1) f.refuse();
  const Shape shape = take_shape(f);
  emit_product(f, shape, {f.required(kElements), f.required(kElements), f.required(kElements), f.required(kElements)});
}

// wmma.load and wmma.store. `mode` holds the fragment, then whether memory holds its transpose.
inline void run_fragment_access(Warp& warp, const Instruction& instruction) {
  const auto& mode = instruction.mode;
  const Fragment fragment{Element(mode[0]), mode[1], mode[2], bool(mode[3])};
  const u32 bytes = fragment.bits() / 8, count = fragment.in_register();
  const int registers = instruction.outputs ? instruction.outputs : fragment.registers();
  for (int lane : Lanes{warp.active}) {
    const u64 start = address_of(warp, instruction, lane), stride = warp.get(instruction.input(1), lane);
    if ((start | stride * bytes) % 4)
      fault(warp, lane, {"misaligned wmma access: its address and stride must be multiples of 4 bytes"});
    for (int r = 0; r < registers; ++r) {
      u64 word = instruction.outputs ? 0 : warp.get(instruction.input(2 + r), lane);
      u32 origin = instruction.outputs ? 0 : memory::origin_of(warp, instruction.input(2 + r), lane);
      for (u32 i = 0; i < count; ++i) {
        const int index = r % fragment.registers() * count + i, row = fragment.row(index, lane),
                  column = fragment.column(index, lane);
        const u64 address = start + (mode[4] ? column * stride + row : row * stride + column) * bytes;
        char* part = reinterpret_cast<char*>(&word) + i * bytes;
        if (instruction.outputs)
          std::memcpy(part, memory::read(warp, lane, instruction.space, address, bytes, origin), bytes);
        else
          memory::write(warp, lane, locate(warp, lane, instruction.space, address, bytes, true), part, bytes, false,
                        &origin, 1);
      }
      if (!instruction.outputs) continue;
      warp.set(instruction.operands[r], lane, word);
      set_mark(warp, instruction.operands[r], 1u << lane, {origin ? ~0u : 0, origin});
    }
  }
}

inline void decode_wmma(Form& f) {
  const int action = f.required("load store mma");
  f.required("sync"), f.take("aligned");
  const Shape shape = take_shape(f);
  const bool is_column_major = f.required("row col");
  if (action == 2) {
    f.required("row col");  // a fragment's registers do not depend on the layout that it was loaded from
    const int d = f.required(kElements), second = f.required(kElements);
    if (!f.has(kElements)) return emit_product(f, shape, {d, kF16, kF16, second});
    return emit_product(f, shape, {d, second, f.required(kElements), f.required(kElements)});
  }
  const int which = f.required(action ? "- - d" : "a b c");
  const Fragment fragment{Element(f.required(kElements)), which == 1 ? shape.n : shape.m,
                          which == 2 ? shape.n : shape.k, which == 2};
  if (fragment.bits() < 8 || !fragment.registers()) f.refuse();
  const bool is_transposed = is_column_major != (which == 1);
  const Form::Address at = f.address(!action, memory::take_space(f));
  const vector<Operand> registers = registers_of(f, action, fragment, !action);
  vector<Operand> inputs{f.count() > 2 ? f.input(2, kB32)
                                       : f.constant(is_transposed ? fragment.rows : fragment.columns)};
  if (action) inputs.insert(inputs.end(), registers.begin(), registers.end());
  inputs.push_back(f.constant(~0u));
  Instruction& made = memory::emit_access(f, run_fragment_access, Flow::kCollective, at,
                                          action ? vector<Operand>{} : registers, inputs, 0);
  made.mode = {fragment.element, u8(fragment.rows), u8(fragment.columns), fragment.is_accumulator, is_transposed};
}

using Tile = u16[8][8];

inline void transpose(Tile& tile) {
  for (int row = 0; row < 8; ++row)
    for (int column = 0; column < row; ++column) std::swap(tile[row][column], tile[column][row]);
}

// Lane 8i + r gives the address of row r of tile i. A tile's 128 bytes are one register of the warp.
inline void run_load_tiles(Warp& warp, const Instruction& instruction) {
  Tile tiles[4];
  Mark marks[4];
  for (int lane = 0; lane < 8 * instruction.outputs; ++lane) {
    u32 origin;
    std::memcpy(tiles[lane / 8][lane % 8],
                memory::read(warp, lane, instruction.space, address_of(warp, instruction, lane), 16, origin), 16);
    if (origin)
      marks[lane / 8] = {
          marks[lane / 8].lanes | (instruction.mode[0] ? 0x11111111u << lane % 8 / 2 : 15u << lane % 8 * 4), origin};
  }
  for (int i = 0; i < instruction.outputs; ++i) {
    if (instruction.mode[0]) transpose(tiles[i]);
    std::memcpy(warp.row(instruction.operands[i]), tiles[i], sizeof(Tile));
    set_mark(warp, instruction.operands[i], ~0u, marks[i]);
  }
}

inline void run_store_tiles(Warp& warp, const Instruction& instruction) {
  for (size_t i = 0; i + 2 < instruction.inputs(); ++i) {
    Tile tile;
    std::memcpy(tile, warp.row(instruction.input(1 + i)), sizeof tile);
    if (instruction.mode[0]) transpose(tile);
    for (int row = 0, lane = 8 * i; row < 8; ++row, ++lane) {
      const u32 origin = 0;
      const Place place = locate(warp, lane, instruction.space, address_of(warp, instruction, lane), 16, true);
      memory::write(warp, lane, place, reinterpret_cast<const char*>(tile[row]), 16, false, &origin, 1);
    }
  }
}

inline void run_transpose(Warp& warp, const Instruction& instruction) {
  Tile tile;
  std::memcpy(tile, warp.row(instruction.input(0)), sizeof tile);
  transpose(tile);
  std::memcpy(warp.row(instruction.operands[0]), tile, sizeof tile);
}

inline void decode_tiles(Form& f) {  // ldmatrix, stmatrix, movmatrix
  f.required("sync"), f.required("aligned"), f.required("m8n8"), f.required("b16");
  const Operand all = f.constant(~0u);
  if (f.opcode == "movmatrix")
    return f.required("trans"),
           void(f.emit(run_transpose, Flow::kCollective, {f.output(f.term(0), kB32)}, {f.input(1, kB32), all}));
  const bool loads = f.opcode == "ldmatrix";
  const Form::Address at = f.address(loads, f.take("shared shared::cta") ? Space::kShared : Space::kGeneric);
  vector<Operand> outputs, inputs;
  for (const Term* item : f.items(!loads, 1 << f.required("x1 x2 x4")))
    loads ? outputs.push_back(f.output(*item, kB32)) : inputs.push_back(f.input(*item, kB32));
  inputs.push_back(all);
  const bool is_transposed = f.take("trans");
  memory::emit_access(f, loads ? run_load_tiles : run_store_tiles, Flow::kCollective, at, outputs, inputs, 0).mode[0] =
      is_transposed;
}

}  // namespace ptx::matrix
