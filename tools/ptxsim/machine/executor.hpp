// Carries out one warp's instructions.
#pragma once
#include <cstring>

#include "arithmetic.hpp"
#include "races.hpp"
#include "warp.hpp"

struct Region {
  u64 start, stop, is_writable;
};

// As `_Launch` in runner.py.
struct Launch {
  const Instruction *code;
  const Row *constants;
  const Region *regions;
  u64 region_count, registers, grid[3], warps, shared_bytes, seed, most_steps;
};

struct Program {
  int32_t number;
  std::vector<Warp> warps;
  std::vector<uint8_t> shared;
  History shared_history;
  uint32_t barriers = 0;
};

struct Executor {
  const Launch &launch;
  History &global_history;
  Program &program;
  Warp &warp;

  // Runs until the warp stops, or has touched memory that another warp might.
  void run() {
    for (bool goes_on = true; goes_on && !warp.strands.empty();) {
      Strand strand = warp.take(launch.code);
      try {
        if (++warp.steps > launch.most_steps) throw Fault{"a loop that does not end"};
        goes_on = step(strand);
      } catch (Fault &fault) {
        fault.at = strand.at;
        throw;
      }
    }
  }

 private:
  const Row &read(int32_t operand) const {
    return operand < 0 ? launch.constants[~operand] : warp.registers[operand];
  }

  bool step(Strand strand) {
    const Instruction &now = launch.code[strand.at];
    Lanes lanes = strand.lanes;
    if (now.guard >= 0) {
      Lanes set = 0;
      for_each(lanes, [&](int lane) { set |= Lanes(read(now.guard)[lane] & 1) << lane; });
      lanes &= now.is_negated ? ~set : set;
    }
    bool leaves = now.op == JUMP || now.op == EXIT;
    warp.place(leaves ? strand.lanes & ~lanes : strand.lanes, strand.at + 1);
    if (!lanes) return true;
    if (now.op >= BARRIER && lanes != ALL_LANES) throw Fault{"lanes wait for others that never come"};
    switch (now.op) {
      case EXIT: return true;
      case JUMP:
        for_each(lanes, [&](int lane) { warp.place(1u << lane, read(now.sources[0])[lane]); });
        return true;
      case BARRIER: warp.is_at_barrier = true; return false;
      case LOAD: case STORE: case ATOMIC: case SWAP_IF: return !access(now, strand.at, lanes);
      default: compute(now, lanes); return true;
    }
  }

  void compute(const Instruction &now, Lanes lanes) {
    const Row &x = read(now.sources[0]), &y = read(now.sources[1]), &z = read(now.sources[2]);
    const Type given = now.given, result = now.result;
    Row values;
    if (now.op > BARRIER && Lanes(z[0]) != ALL_LANES)
      throw Fault{"an exchange in part of a warp, which the machine lacks"};
    if (now.op == SELECT) {
      for_each(lanes, [&](int lane) { values[lane] = z[lane] & 1 ? x[lane] : y[lane]; });
    } else if (now.op == BUTTERFLY) {
      for_each(lanes, [&](int lane) { values[lane] = x[(lane ^ y[lane]) % LANES]; });
    } else if (now.op == REDUCE) {
      u64 total = given(x[0]);
      with_operator(now.combine, given.is_signed, [&](auto combine) {
        for (int lane = 1; lane < LANES; lane++) total = combine(total, given(x[lane]));
      });
      values.fill(total);
    } else {
      const Type second = now.op == SHL || now.op == SHR ? Type{32, false} : given;
      with_operator(now.op, given.is_signed, [&](auto apply) {
        for_each(lanes, [&](int lane) { values[lane] = apply(given(x[lane]), second(y[lane])); });
      });
    }
    Row &target = warp.registers[now.data[0]];
    for_each(lanes, [&](int lane) { target[lane] = result(values[lane]); });
  }

  // Returns whether the memory is such that the launch may write it.
  bool access(const Instruction &now, int32_t at, Lanes lanes) {
    const int size = now.given.bits / 8 * (now.op == SWAP_IF ? 1 : now.count);
    const Op op = now.op == SWAP_IF ? ATOMIC : now.op;
    const Access who{op, at, program.number, int32_t(&warp - program.warps.data()), program.barriers, 0};
    History &history = now.is_shared ? program.shared_history : global_history;
    bool is_contested = false;
    u64 previous = 1ULL << 63;
    for_each(lanes, [&](int lane) {
      const u64 address = read(now.sources[0])[lane] + read(now.sources[1])[lane];
      const bool is_writable = check(address, size, now.is_shared, op != LOAD);
      uint8_t *memory = now.is_shared ? &program.shared[address] : (uint8_t *)address;
      const bool has_changed = transfer(now, lane, memory);
      if (is_writable && (address != previous || has_changed))
        history.add(who, address, size, !has_changed);
      is_contested |= is_writable;
      previous = address;
    });
    return is_contested;
  }

  // Returns whether the bytes are writable.
  bool check(u64 address, u64 size, bool is_shared, bool is_write) const {
    if (address % size) throw Fault{"misaligned address", address};
    auto lies_in = [=](u64 start, u64 stop) {
      return address >= start && address < stop && size <= stop - address;
    };
    if (is_shared) {
      if (!lies_in(0, program.shared.size())) throw Fault{"out of bounds in shared memory", address};
      return true;
    }
    bool is_readable = false;
    for (const Region *each = launch.regions; each < launch.regions + launch.region_count; each++) {
      if (!lies_in(each->start, each->stop)) continue;
      if (each->is_writable) return true;
      is_readable = true;
    }
    if (is_write || !is_readable)
      throw Fault{is_write ? "write out of bounds" : "read out of bounds", address};
    return false;
  }

  // One lane's part of an access. Returns whether memory changed. The host is little-endian too.
  bool transfer(const Instruction &now, int lane, uint8_t *memory) {
    const int width = now.given.bits / 8;
    bool has_changed = false;
    for (int part = 0; part < (now.op == SWAP_IF ? 1 : now.count); part++, memory += width) {
      u64 old = 0;
      std::memcpy(&old, memory, width);
      u64 value = old = now.given(old), operand = now.given(read(now.sources[2])[lane]);
      if (now.op == STORE) value = read(now.data[part])[lane];
      if (now.op == SWAP_IF && old == operand) value = read(now.data[1])[lane];
      if (now.op == ATOMIC)
        with_operator(now.combine, now.given.is_signed, [&](auto combine) { value = combine(old, operand); });
      if (now.op != STORE) warp.registers[now.data[part]][lane] = old;
      if (now.op != LOAD) std::memcpy(memory, &value, width);
      has_changed |= now.given(value) != old;
    }
    return has_changed;
  }
};
