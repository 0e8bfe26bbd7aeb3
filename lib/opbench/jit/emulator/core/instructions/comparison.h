// Comparison and selection.
#pragma once
#include "half.h"

namespace ptx::comparison {

constexpr string_view kTypes = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64";
constexpr string_view kCompared = "b16 b32 b64 u16 u32 u64 s16 s32 s64 f32 f64 f16 f16x2 bf16 bf16x2";

// A comparison's place here is a mask of the outcomes that make it true: less 1, equal 2, greater 4, unordered 8.
constexpr string_view kComparisons = "- lt eq le gt ne ge num nan ltu equ leu gtu neu geu";

template <class T> u32 compare(T a, T b, u32 outcomes) {
  return (outcomes & (a < b ? 1 : a == b ? 2 : a > b ? 4 : 8)) != 0;
}
template <class T> T select(T a, T b, u32 condition) { return condition ? a : b; }

// The outcome for each value in operands 1 and 2: two for a pair of halves, else one.
inline vector<Operand> outcomes_of(Form& f, Type type) {
  constexpr int kUnsigned[] = {1, 3, 4, 6};
  const int other_name = type.kind == 'u' ? f.optional("lo ls hi hs") : -1;
  const Operand wanted = f.constant(other_name >= 0 ? kUnsigned[other_name] : f.required(kComparisons));
  if (type.kind == 'h') {
    half::Halves halves{f, type};
    const Operand a = halves.input(1), b = halves.input(2);
    vector<Operand> outcomes;
    for (int i = 0; i < halves.count; ++i)
      outcomes.push_back(f.compute(op<compare<float>>, {halves.wide(a, i), halves.wide(b, i), wanted}));
    return outcomes;
  }
  Operand a = f.input(1, type), b = f.input(2, type);
  if (type == "f32" && f.take("ftz")) a = f.compute(op<flush>, {a}), b = f.compute(op<flush>, {b});
  if (type.kind == 'f') return {f.compute(BY_FLOAT(type, compare), {a, b, wanted})};
  return {f.compute(BY_INTEGER(type, compare), {a, b, wanted},
                    type.bits > 16 ? Arithmetic::kCompare : Arithmetic::kNone, type.kind != 'u')};
}

// Join each outcome with the fourth operand, if the form says how.
inline void join_with_predicate(Form& f, vector<Operand>& outcomes) {
  const int how = f.optional("and or xor");
  if (how < 0) return;
  const Elementwise functions[] = {op<bits::bit_and<u32>>, op<bits::bit_or<u32>>, op<bit_xor<u32>>};
  const Operand other = f.input(3, kPredicate);
  for (Operand& outcome : outcomes) outcome = f.combine(functions[how], {outcome, other});
}

inline void decode_setp(Form& f) {
  vector<Operand> outcomes = outcomes_of(f, f.type(kCompared));
  vector<const Term*> targets = f.items(0, 0);
  if (targets.size() > outcomes.size()) outcomes.push_back(f.compute(op<bit_xor<u32>>, {outcomes[0], f.constant(1)}));
  if (targets.size() != outcomes.size()) f.refuse();
  join_with_predicate(f, outcomes);
  if (targets[0]->name == f.statement.guard.name)  // the guard changes last
    std::swap(targets.front(), targets.back()), std::swap(outcomes.front(), outcomes.back());
  for (size_t i = 0; i < targets.size(); ++i) f.assign(f.output(*targets[i], kPredicate), outcomes[i]);
}

inline void decode_set(Form& f) {
  const Type result = f.type("u16 s16 u32 s32 f32 f16 f16x2 bf16 bf16x2");
  vector<Operand> outcomes = outcomes_of(f, f.type(kCompared));
  join_with_predicate(f, outcomes);
  const u32 truth = result == "f32" ? 0x3f800000 : result.kind != 'h' ? ~0u : result.name[0] == 'b' ? 0x3f80 : 0x3c00;
  for (Operand& outcome : outcomes) outcome = f.compute(op<select<u32>>, {f.constant(truth), f.constant(0), outcome});
  f.result(outcomes.size() == 1 ? outcomes[0]
                                : f.combine(op<bits::join_fields>, {outcomes[0], outcomes[1], f.constant(16)}));
}

inline void decode_select(Form& f) {  // selp, slct
  const Type type = f.type(kTypes), tested = f.opcode == "slct" ? f.type("s32 f32") : kPredicate;
  Operand condition = f.input(3, tested);
  if (tested == "f32" && f.take("ftz")) condition = f.compute(op<flush>, {condition});
  if (!(tested == "pred"))
    condition =
        f.compute(tested == "f32" ? op<compare<float>> : op<compare<s32>>, {condition, f.constant(0), f.constant(6)});
  const Operand value =
      f.compute(BY_WIDTH(type, select), {f.input(1, type), f.input(2, type), condition}, Arithmetic::kSelect);
  f.last().undefined = Undefined::kIfSelected;
  f.result(value);
}

}  // namespace ptx::comparison
