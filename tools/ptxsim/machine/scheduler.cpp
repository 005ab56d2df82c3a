// Runs a launch: its programs in a random order, a few at a time, with their warps interleaved.
#include <memory>
#include <numeric>
#include <random>

#include "executor.hpp"

namespace {

constexpr size_t RESIDENT_PROGRAMS = 8;
constexpr uint8_t UNWRITTEN = 0xA5;

Program start(const Launch &launch, int32_t number, Row *registers) {
  Program program{number, {}, std::vector<uint8_t>(launch.shared_bytes, UNWRITTEN), {}};
  for (u64 index = 0; index < launch.warps; index++, registers += launch.registers) {
    std::iota(registers[THREAD].begin(), registers[THREAD].end(), index * LANES);
    for (u64 axis = 0, rest = number; axis < 3; rest /= launch.grid[axis++]) {
      registers[PROGRAM + axis].fill(rest % launch.grid[axis]);
      registers[GRID + axis].fill(launch.grid[axis]);
    }
    program.warps.push_back({registers, {{0, ALL_LANES}}});
  }
  return program;
}

// For a program none of whose warps can run. Returns false if that is because all have exited.
bool pass_barrier(Program &program) {
  auto waiting = std::find_if(program.warps.begin(), program.warps.end(),
                              [](const Warp &warp) { return warp.is_at_barrier; });
  if (waiting == program.warps.end()) return false;
  const int32_t barrier = waiting->strands[0].at - 1;
  for (Warp &warp : program.warps) {
    const int32_t other = warp.is_at_barrier ? warp.strands[0].at - 1 : -1;
    if (other != barrier) throw Fault{"warps part ways at a barrier", 0, other, barrier};
    warp.is_at_barrier = false;
  }
  program.barriers++;
  return true;
}

// Gives one of the program's warps a turn. Returns false once the program has ended.
bool advance(const Launch &launch, History &history, Program &program, u64 choice) try {
  for (u64 tried = 0; tried < launch.warps; tried++) {
    Warp &warp = program.warps[(choice + tried) % launch.warps];
    if (warp.is_at_barrier || warp.strands.empty()) continue;
    Executor{launch, history, program, warp}.run();
    return true;
  }
  return pass_barrier(program);
} catch (Fault &fault) {
  fault.program = program.number;
  throw;
}

// Returns the most instructions that any one warp carried out.
u64 run(const Launch &launch) {
  std::mt19937_64 random(launch.seed);
  std::vector<int32_t> waiting(launch.grid[0] * launch.grid[1] * launch.grid[2]);
  std::iota(waiting.begin(), waiting.end(), 0);
  std::shuffle(waiting.begin(), waiting.end(), random);

  // Kept between launches, since fresh pages would cost more than most launches do.
  thread_local std::vector<Row> registers;
  const u64 rows = launch.warps * launch.registers;
  registers.resize(std::max<u64>(registers.size(), RESIDENT_PROGRAMS * rows));

  u64 most_steps = 0;
  History history;
  std::unique_ptr<Program> resident[RESIDENT_PROGRAMS];
  for (size_t unfinished = waiting.size(); unfinished;) {
    const size_t place = random() % RESIDENT_PROGRAMS;
    auto &program = resident[place];
    if (!program && !waiting.empty()) {
      program = std::make_unique<Program>(start(launch, waiting.back(), &registers[place * rows]));
      waiting.pop_back();
    }
    if (program && !advance(launch, history, *program, random() % launch.warps)) {
      for (const Warp &warp : program->warps) most_steps = std::max(most_steps, warp.steps);
      program.reset();
      unfinished--;
    }
  }
  return most_steps;
}

}  // namespace

// Leaves `fault` as it is unless the launch has one.
extern "C" void simulate(const Launch *launch, Fault *fault, u64 *most_steps) {
  try {
    *most_steps = run(*launch);
  } catch (const Fault &found) {
    *fault = found;
  }
}
