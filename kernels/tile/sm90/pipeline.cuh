// The skeleton of the tile kernels: what a block keeps in shared memory, and how it passes between threads.
//
// A block stays on its multiprocessor and runs kTeams independent teams. A team's producer warps draw tasks (a
// window of lines for one sharer), copy the window's own lines into a "held" buffer, and stream its tiles through a
// ring of stages. Its kBands consumer warpgroups each take one band of the window, 64 rows high, and share the stream.
//
//   pass      held                   streamed
//   forward   query                  key, value
//   query     query, grad_out        out (once for each band), then key, value
//   key       key, value             query, grad_out (for each head of the unit)
//
// Compile with PASS, TEAMS, BANDS, HELD_STAGES, PACK (heads that become rows of one band) and SCATTER.
#pragma once
#include "common/merge.cuh"
#include "tile/sm90/matrix.cuh"

constexpr int kTeams = TEAMS, kBands = BANDS, kHeldStages = HELD_STAGES, kPack = PACK;
constexpr bool kIsQueryPass = PASS == QUERY_PASS, kIsKeyPass = PASS == KEY_PASS, kScatter = SCATTER;

constexpr int kConsumers = kTeams * kBands;
constexpr int kThreads = (1 + kConsumers) * kGroupSize;
constexpr int kProducerWarps = 4 / kTeams;  // per team
constexpr int kProducerThreads = kProducerWarps * kWarpSize;
static_assert(kConsumers >= 2 && kConsumers <= 4, "register budgets exist for two to four consumers");
constexpr int kProducerRegisters = kConsumers == 2 ? 56 : 32;
constexpr int kConsumerRegisters = kConsumers == 2 ? 224 : kConsumers == 3 ? 160 : 112;

// Named barriers: one for each consumer, one for each band's turn, and one for each team's producer warps.
constexpr int kFirstConsumerBarrier = 1, kFirstTurnBarrier = 5, kFirstProducerBarrier = 8;

constexpr int kBandLines = kTileSize / kPack;  // lines of the pattern in a band
constexpr int kWindowLines = kBands * kBandLines;
static_assert(kBandLines >= 2, "a band's bits are copied 16 bytes at a time");

constexpr int kWidestDim = kKeyDim > kValueDim ? kKeyDim : kValueDim;
constexpr int kWidth = kWidestDim <= 32 ? 32 : kWidestDim <= 64 ? 64 : 128;  // narrower lines are filled with zeros
constexpr int kSums = kWidth / 2;
constexpr bool kIsTall = kBands > 1;
constexpr bool kNeedsColumns = kHasMasks || kScatter;
using Lines = Matrix<kWidth>;

// engines/fused/tile/plan.py describes the format.
struct Plan {
  TensorMap streamed[2];  // present if `has_maps`
  alignas(8) bool has_maps;
  const int* lines;     // [window, kWindowLines]; -1 is padding
  const int* columns;   // [tile, 64]
  const u64* bits;      // [tile, kWindowLines]
  const Piece* pieces;  // a segment is a window, and the range is of tiles
  alignas(8) u32 piece_count;
  alignas(8) u32 windows_per_pattern;
  const int* first_positions;  // [tile, kWindowLines]: where each word's entries start in `positions`
  const int* positions;        // each entry's place in its head's CSR columns; present if kNeedsPositions
  alignas(8) u32 task_count;
  alignas(8) u32 first_tail_task;  // in a plan without parts, the pieces from here on are cut as they are drawn,
  alignas(8) u32 tail_parts;       // into this many tasks each, so that the last round keeps every team busy
  alignas(8) u32 part_count;       // for each sharer
  PartBuffers parts;               // [sharer, part, row of the window], with a counter for each warp's rows
  u32* tasks_drawn;                // 0, before and after
  Schedule schedule;
};

struct alignas(16) Task {
  Piece piece;  // a segment of -1 ends the kernel
  int batch, unit;
  u32 sharer;
  int repeats;  // how often the tiles are streamed: once for each head in the key pass
  int lines[kWindowLines];
};

// What travels with a stage's two matrices.
struct alignas(16) StageNotes {
  u64 bits[kWindowLines];
#if PASS == KEY_PASS
  float lse2[kTileSize], delta[kTileSize];
  int columns[kNeedsColumns ? kTileSize : 1];
#elif PASS == QUERY_PASS
  union {
    float stats[2][kTileSize];  // with a band's output: its peaks, then its log totals
    int columns[kTileSize];
  };
#else
  int columns[kNeedsColumns ? kTileSize : 1];
#endif
};

template <int kSlots>
struct Ring {
  Barrier filled[kSlots], emptied[kSlots];
};

// One side's place in a ring.
template <int kSlots>
struct Cursor {
  u32 slot = 0, parity = 0;

  __device__ void advance() {
    if (++slot == kSlots) slot = 0, parity ^= 1;
  }
};

constexpr int kHeldMatrices = PASS == FORWARD_PASS ? 1 : 2;
// A task is written before its held lines, and read after they are given up.
constexpr int kTaskSlots = kHeldStages + 2;

// Where consumers rearrange what they have computed.
union Workspace {
  Exit<kWidth> exits[kBands][4];  // for each warp
#if SCATTER
  Matrix<kTileSize> transposed[2];  // a tile's score gradients, then its weights
#endif
};

constexpr int kFixedBytes = kHeldStages * (kBands * kHeldMatrices * sizeof(Lines) + sizeof(Ring<1>)) +
                            sizeof(Workspace) + kTaskSlots * sizeof(Task) + 16;
constexpr int kStageBytes = 2 * sizeof(Lines) + sizeof(StageNotes) + sizeof(Ring<1>);
constexpr int kStages = (kSharedMemoryBytes / kTeams - kFixedBytes) / kStageBytes;
static_assert(kStages >= 2, "copies overlap products only if two stages fit");
static_assert(!kScatter || kBands == 1, "a team has room to transpose one band's weights");

struct TeamMatrices {
  Lines held[kHeldStages][kBands][kHeldMatrices];
  Lines streamed[kStages][2];
  Workspace workspace;
};

struct TeamNotes {
  Task tasks[kTaskSlots];
  StageNotes stages[kStages];
  Ring<kHeldStages> held_ring;
  Ring<kStages> stage_ring;
  u32 drawn[2];  // passes a task number between producer warps

  __device__ void initialise() {
    for (int i = 0; i < kHeldStages; i++) {
      held_ring.filled[i].initialise(kProducerThreads + 1);  // the copies, and the thread that writes the task
      held_ring.emptied[i].initialise(kGroupSize * kBands);
    }
    for (int i = 0; i < kStages; i++) {
      stage_ring.filled[i].initialise(kProducerThreads);
      stage_ring.emptied[i].initialise(kGroupSize * kBands);
    }
  }
};

constexpr int kMatrixBytes = kTeams * sizeof(TeamMatrices);
static_assert(kMatrixBytes + kTeams * sizeof(TeamNotes) <= kSharedMemoryBytes, "kStages must fit");

__device__ inline TeamMatrices& matrices_of(int team) {
  return reinterpret_cast<TeamMatrices*>(dynamic_shared_memory())[team];
}
__device__ inline TeamNotes& notes_of(int team) {
  return reinterpret_cast<TeamNotes*>(dynamic_shared_memory() + kMatrixBytes)[team];
}

// The same value, which the compiler now knows to be equal across the warp.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Row `row` of a band is head `row % kPack` of the unit, at line `row / kPack`.
__device__ inline int head_of(int unit, int row) { return unit * kPack + row % kPack; }
