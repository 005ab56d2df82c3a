// The operators on integers. Their operands are already extended to 64 bits.
#pragma once
#include "instruction.hpp"

inline u64 divide(u64 x, u64 y, bool is_signed) {
  if (!y) throw Fault{"division by zero"};
  if (!is_signed) return x / y;
  return int64_t(y) == -1 ? -x : int64_t(x) / int64_t(y);  // the host would trap on an overflow
}

// Passes the operator to `use`, so that a loop over the lanes is compiled for each.
template <class Use>
void with_operator(Op op, bool is_signed, Use use) {
  u64 bias = u64(is_signed) << 63;  // orders signed numbers as unsigned ones
  auto less = [=](u64 x, u64 y) -> u64 { return (x ^ bias) < (y ^ bias); };
  switch (op) {
    case ADD: return use([](u64 x, u64 y) { return x + y; });
    case SUB: return use([](u64 x, u64 y) { return x - y; });
    case MUL: return use([](u64 x, u64 y) { return x * y; });
    case DIV: return use([=](u64 x, u64 y) { return divide(x, y, is_signed); });
    case REM: return use([=](u64 x, u64 y) { return x - divide(x, y, is_signed) * y; });
    case MIN: return use([=](u64 x, u64 y) { return less(x, y) ? x : y; });
    case MAX: return use([=](u64 x, u64 y) { return less(x, y) ? y : x; });
    case AND: return use([](u64 x, u64 y) { return x & y; });
    case OR: return use([](u64 x, u64 y) { return x | y; });
    case XOR: return use([](u64 x, u64 y) { return x ^ y; });
    case SHL: return use([](u64 x, u64 y) { return y < 64 ? x << y : 0; });
    case SHR:
      return use([=](u64 x, u64 y) {
        u64 fill = x & bias ? ~0ULL : 0;
        return y < 64 ? ((x ^ fill) >> y) ^ fill : fill;
      });
    case EQ: return use([](u64 x, u64 y) -> u64 { return x == y; });
    case NE: return use([](u64 x, u64 y) -> u64 { return x != y; });
    case LT: return use(less);
    case LE: return use([=](u64 x, u64 y) -> u64 { return !less(y, x); });
    case SECOND: return use([](u64, u64 y) { return y; });
    default: throw Fault{"an operator that the machine lacks"};
  }
}
