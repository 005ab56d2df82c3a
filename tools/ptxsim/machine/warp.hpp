// A warp's registers, and where its lanes are in the code.
#pragma once
#include <algorithm>
#include <array>
#include <vector>

#include "instruction.hpp"

using Lanes = uint32_t;  // a bit for each
using Row = std::array<u64, LANES>;
constexpr Lanes ALL_LANES = ~0u;

template <class Body>
void for_each(Lanes lanes, Body body) {
  if (lanes == ALL_LANES)  // a loop that the compiler can vectorise
    for (int lane = 0; lane < LANES; lane++) body(lane);
  else
    for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

// Lanes that are at the same instruction.
struct Strand {
  int32_t at;
  Lanes lanes;
};

struct Warp {
  Row *registers;
  std::vector<Strand> strands;  // none once every lane has exited
  bool is_at_barrier = false;
  u64 steps = 0;

  void place(Lanes lanes, int32_t at) {
    if (!lanes) return;
    auto is_not_before = [=](const Strand &strand) { return strand.at >= at; };
    auto next = std::find_if(strands.begin(), strands.end(), is_not_before);
    if (next != strands.end() && next->at == at)
      next->lanes |= lanes;
    else
      strands.insert(next, {at, lanes});
  }

  // The earliest strand that can go on, since lanes that are ahead may be caught up with.
  Strand take(const Instruction *code) {
    auto can_go_on = [=](const Strand &strand) {
      return code[strand.at].op < BARRIER || strand.lanes == ALL_LANES;
    };
    auto next = std::find_if(strands.begin(), strands.end(), can_go_on);
    if (next == strands.end()) throw Fault{"lanes wait for others that never come", 0, -1, strands[0].at};
    Strand strand = *next;
    strands.erase(next);
    return strand;
  }
};
