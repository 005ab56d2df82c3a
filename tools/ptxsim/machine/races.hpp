// Finds two accesses to one byte that nothing orders, in whichever order they happened to run.
#pragma once
#include <unordered_map>
#include <vector>

#include "instruction.hpp"

struct Access {
  Op op;  // LOAD, STORE or ATOMIC
  int32_t at, program, warp;
  uint32_t barriers;  // that its program has passed
  uint32_t bytes;     // a bit for each that it touches, of 16 aligned ones
};

class History {
 public:
  // `changes_nothing` is for a store of the value that is already there.
  void add(Access access, u64 address, int size, bool changes_nothing) {
    access.bytes = ((1u << size) - 1) << (address % 16);
    std::vector<Access> &earlier = accesses_[address / 16];
    for (const Access &other : earlier) {
      if (!(other.bytes & access.bytes)) continue;
      if (other.op == access.op && (access.op != STORE || changes_nothing)) continue;
      if (other.program != access.program) throw Fault{"race between programs", address, other.at};
      if (other.warp != access.warp && other.barriers == access.barriers)
        throw Fault{"race between warps", address, other.at};
    }
    remember(earlier, access);
  }

 private:
  // Thousands of programs read one word, so keep only what could give a race that others do not.
  static void remember(std::vector<Access> &earlier, const Access &access) {
    int32_t first_program = -1;
    for (Access &other : earlier) {
      if (other.op != access.op || other.bytes != access.bytes) continue;
      if (other.program == access.program && other.warp == access.warp) {
        other = access;
        return;
      }
      // Whatever comes next is from another program than one of these two.
      if (first_program >= 0 && other.program != first_program) return;
      first_program = other.program;
    }
    earlier.push_back(access);
  }

  std::unordered_map<u64, std::vector<Access>> accesses_;
};
