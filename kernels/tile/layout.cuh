// What the tile kernels are compiled for, and what they are told.
//
// A task is a window of lines for one batch-head. It holds the window's own lines, and streams its tiles through
// stages in shared memory, each with STAGE_LINES of a tile's 64. Each band of the window, 64 rows high, has a consumer
// of four warps; or, where one has too few registers for the sums, ROLES of them. They all share the stream.
//
//   pass      held               streamed                                  roles
//   forward   query              key, value                                a share of the channels each
//   query     query, grad_out    key, value                                a share of the channels each
//   key       key, value         query, grad_out (for each head in turn)   grad_value; grad_key
//
// PACK heads become rows of one band, or in the key pass columns of one tile. A back end, in sm80/ or sm90/, says how
// lines are loaded and multiplied. engines/fused/tile/builds.py sets the macros.
#pragma once
#include "common/merge.cuh"
#include "common/runs.cuh"
#include "plan/marks.cuh"
#include "plan/positions.cuh"
#include "ptx/hopper.cuh"
#include "tile/query_sums.cuh"

constexpr int kBands = BANDS, kRoles = ROLES, kStageLines = STAGE_LINES, kParts = kTileSize / kStageLines;
constexpr int kCopyWarps = COPY_WARPS, kCopyThreads = kCopyWarps * kWarpSize;  // those that load a task's lines
constexpr bool kIsQueryPass = PASS == QUERY_PASS, kIsKeyPass = PASS == KEY_PASS, kScatter = SCATTER;
constexpr bool kRelays = RELAYS;            // whether the key pass finds the query gradients too, in a fixed order
constexpr bool kSlides = SLIDES;            // and whether its windows start from a common tile in every `period`
constexpr bool kValueIsKey = VALUE_IS_KEY;  // a value is the first channels of its key, and is not loaded again
constexpr int kPack = kIsKeyPass ? 1 : PACK, kColumnPack = kIsKeyPass ? PACK : 1, kListedRows = kTileSize / kColumnPack;

enum Format { CondensedPlan, MarkedPlan, ListedPlan };
constexpr bool kIsCondensed = FORMAT == CondensedPlan, kIsMarked = FORMAT == MarkedPlan,
               kIsListed = FORMAT == ListedPlan;
static_assert(kIsListed == (kIsKeyPass && kScatter),
              "only a listed plan packs the columns that a key pass scatters to");
static_assert(!kIsListed || !kHasBias, "a listed plan does not lead to its entries");
static_assert(!kIsListed || ScoreMod::kLearnt == 0, "only a query pass finds the gradients of learnt tensors");

constexpr int kBandLines = kTileSize / kPack;  // lines of the pattern in a band
constexpr int kWindowLines = kBands * kBandLines;
static_assert(kBandLines * kPack == kTileSize, "packed heads must fill a band's rows exactly");
static_assert(kStageLines % kColumnPack == 0, "every stage starts with the first of the packed heads");
static_assert(kBands == 1 || (kRoles == 1 && !kScatter), "only one band has room for roles, or to transpose weights");
static_assert(!kValueIsKey || (!kIsKeyPass && kValueDim <= kKeyDim), "only streamed keys can serve as values");
static_assert(!kHasEdgeKey && !kHasEdgeValue, "a product of tiles has no place for a term of each entry");

constexpr bool kIsTall = kBands > 1;
constexpr bool kModUsesColumns = kIsKeyPass ? ScoreMod::kUsesI : ScoreMod::kUsesJ;
constexpr bool kNeedsColumns = kHasMasks || kScatter || kModUsesColumns;
constexpr bool kDescribesTiles =
    !kIsCondensed || kHasDropout;  // whether the loader works out any of a stage's metadata

// How a cell finds its bias: see `Positions`. A table stands between them if INDIRECT.
constexpr bool kIsIndirect = INDIRECT, kFindsByColumn = kIsKeyPass && !kIsIndirect;
constexpr bool kListsThinTiles = BACK_END == 90 && kHasBias && kIsCondensed && !kIsTall && kPack == 1;

// engines/fused/tile/plan.py describes the formats.
struct TilePlan {
  TensorMap streamed[2];  // present if `has_maps`
  alignas(8) bool has_maps;
  const Piece* pieces;  // a segment is a window, and the range is of tiles
  Divisor piece_count, windows_per_pattern;
  alignas(8) u32 task_count;
  alignas(8) u32 first_tail_task;  // in a plan without splits, the pieces from here on are cut as they are drawn,
  alignas(8) u32 tail_splits;      // into this many tasks each, so that the last round keeps the whole GPU busy
  alignas(8) u32 split_count;      // for each batch-head
  SplitBuffers splits;             // [batch-head, split, row of the window], with a counter for each warp's rows
  u32* tasks_drawn;                // 0, before and after
  u32* pace;                       // 0 before, if the tasks are to keep pace: see sm90/pace.cuh
  Schedule schedule;
  alignas(8) u32 sharing_batches;  // so many batch elements share a bias, and take each head side by side

  // A condensed plan. A listed one has only `columns`, [tile, kListedRows].
  const u64* bits;     // [tile, kWindowLines]
  const int* lines;    // [window, kWindowLines]; -1 is padding
  const int* columns;  // [tile, 64]
  Positions positions;

  // A compact pattern, and its marked plan.
  Runs runs;
  MarkedTiles marked;
  alignas(8) u32 kept_bits;  // `bits` has so many tiles' by their number; the loader finds any others' from the runs

  // For a key pass that also finds the query gradients.
  QuerySums query_sums;
  MarkedTiles squares;                // with RELAYS: the windows of 64 rows,
  alignas(8) u32 first_task;          // where this launch starts among the tasks of all heads,
  alignas(8) u32 first_closing_task;  // and where its last heads start,
  Divisor closing_interleave;         // of which so many run side by side
  Divisor period;                     // with SLIDES: in places, see sm90/courier.cuh
};

struct alignas(16) Task {
  Piece piece;  // kNoSegment if there is none
  int batch, unit;
  u32 batch_head;
  int repeats;  // how often the tiles are streamed: once for each head in the key pass
  int lines[kWindowLines];
};

// What leads a tile's cells to their bias.
struct alignas(16) StageEntries {
  unsigned char thin_starts[kListsThinTiles ? kTileSize : 1];
  union alignas(16) {
    u32 first[kWindowLines];
    ColumnWord by_column[kFindsByColumn ? kWindowLines / kWordKeys * kTileSize : 1];
    struct {
      float bias[kListsThinTiles ? kThinEntries : 1];
      int positions[kListsThinTiles && kIsQueryPass ? kThinEntries : 1];  // for its gradient
    } thin;
  };
};

// What travels with a stage's lines. All but the words and the terms are of the whole tile.
struct alignas(16) StageMetadata {
  u64 bits[kWindowLines + kWindowLines % 2];
#if HAS_DROPOUT
  u32 dropout_words[kStageLines];
#endif
#if PASS == KEY_PASS
  float lse2[kStageLines], delta[kStageLines];
  int columns[kNeedsColumns ? kTileSize : 1];
#elif STREAMS_OUTPUTS
  union {
    float stats[2][kTileSize];  // with a band's output: its peaks, then its log totals
    int columns[kTileSize];
  };
#else
  int columns[kNeedsColumns ? kTileSize : 1];
#endif
#if HAS_BIAS
  StageEntries entries;
#endif
};

// The tile in the current stage, or a part of it.
struct Tile {
  int first_slot;         // of the part
  int repeat;             // which head of the unit, in the key pass
  bool is_last;           // of the task
  bool is_full = false;   // whether all this warp's cells are already known to be visible
  bool is_empty = false;  // with RELAYS, whether the band is known to have no cell in it

  __device__ bool is_first_part() const { return first_slot == 0; }
  __device__ bool is_last_part() const { return first_slot == kTileSize - kStageLines; }
};

// A stream counts in steps: the parts of its tiles.
__device__ inline int tile_at(int step) { return u32(step) / kParts; }
__device__ inline int first_slot_at(int step) { return u32(step) % kParts * kStageLines; }

// The same value, which the compiler now knows to be equal across the warp.
__device__ inline int uniform(int value) { return __shfl_sync(kWholeWarp, value, 0); }

// Row `row` of a band is head `row % kPack` of the unit, at line `row / kPack`.
__device__ inline int head_of(int unit, int row) { return unit * kPack + row % kPack; }
