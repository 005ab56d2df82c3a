// What assembler.py hands to the machine, and the fault that the machine hands back.
#pragma once
#include <cstdint>

using u64 = uint64_t;
constexpr int LANES = 32;

// The names and their order are those of `Op` in instruction.py.
enum Op : int32_t {
  ADD, SUB, MUL, DIV, REM, MIN, MAX, AND, OR, XOR, SHL, SHR, EQ, NE, LT, LE, SECOND,
  SELECT, LOAD, STORE, ATOMIC, SWAP_IF, JUMP, EXIT, BARRIER, BUTTERFLY, REDUCE,
};

// The first registers of each thread, as `SPECIAL` in instruction.py names them.
enum Special { THREAD, PROGRAM, GRID = PROGRAM + 3 };

struct Type {
  int32_t bits, is_signed;

  // A register holds 64 bits, whatever its declared width, so every use cuts and extends it.
  u64 operator()(u64 value) const {
    u64 kept = value & (~0ULL >> (64 - bits)), sign = u64(is_signed) << (bits - 1);
    return (kept ^ sign) - sign;
  }
};

// An operand is a register's number, or the complement of a constant's.
struct Instruction {
  Op op, combine;  // the second is the arithmetic of ATOMIC and REDUCE
  Type given, result;
  int32_t guard, is_negated, is_shared;
  int32_t count, data[4];  // the registers that are written, or stored
  int32_t sources[3];      // of an access to memory: the address, its offset, the value
};

// Thrown at the first thing that a kernel does wrong.
struct Fault {
  const char *what;
  u64 address = 0;
  int64_t other = -1;  // the instruction that this one conflicts with
  int64_t at = -1, program = -1;
};
