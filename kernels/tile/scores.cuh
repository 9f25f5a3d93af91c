// From a tile's dot products to its scores, by the scale, the bias and `score_mod`; and back to their gradients.
#pragma once
#include "tile/bias.cuh"
#include "tile/diagonals.cuh"

// A function that only adds to the score is like a bias: it leaves the score's gradient as it is.
constexpr bool kHasSlopes = kHasScoreMod && !ScoreMod::kOnlyAdds;
constexpr bool kLearns = kIsQueryPass && ScoreMod::kLearnt > 0;
// Whether a cell's own gradient leaves the tile, so that a NaN under a score of -inf must be kept from it.
constexpr bool kIsBeyondRepair = kLearns || kScatter || (kIsQueryPass && kHasBias);

// The factor from a cell, once it has its options, to its score.
__device__ inline float cell_scale(const Problem& problem) { return kHasBias || kHasScoreMod ? 1 : problem.scale; }

// Adds up a thread's gradients for as long as they go to one element, as they do along a diagonal of a table of
// distances, and all over a tile where that is clamped.
class RunningSink {
  struct Run {
    i64 index = -1;
    float sum = 0;
  } runs[ScoreMod::kLearnt + 1];
  const GlobalSink<SUMS_EXACTLY> sink;

 public:
  __device__ explicit RunningSink(const Gradients& grads) : sink(grads.score_mod_sink()) {}

  template <typename Flat>
  __device__ void operator()(int place, Flat index, float amount) {
    Run& run = runs[place];
    if (index != Flat(run.index)) sink(place, Flat(run.index), run.sum), run = {index, 0};
    run.sum += amount;
  }

  __device__ void flush() const {
#pragma unroll
    for (int place = 0; kIsQueryPass && place < ScoreMod::kLearnt; place++)
      sink(place, runs[place].index, runs[place].sum);
  }
};

// `score_mod` for a thread's cells, over a whole task: one for each head that they have.
class CellMods {
  static constexpr int kHeads = kIsListed ? kColumnPack / 4 : kPack > 8 ? 2 : 1;
  static constexpr bool kHeadChanges = kIsKeyPass && kIsGrouped && !kIsListed;

  const Problem& problem;
  const Consumer& consumer;
  ScoreMod mods[kHeads];
  RunningSink sink;

  // Which of those heads a cell has, and the first cell that has it.
  __device__ static constexpr int head_number(int cell) {
    return (kIsListed ? cell / 4 * 2 + cell % 2 : side_of(cell)) % kHeads;
  }
  __device__ static constexpr int first_cell(int number) {
    return kIsListed ? number / 2 * 4 + number % 2 : 2 * number;
  }

 public:
  __device__ CellMods(const Problem& problem, const Gradients& grads, const Consumer& consumer)
      : problem(problem), consumer(consumer), sink(grads) {
#pragma unroll
    for (int number = 0; number < kHeads; number++)
      mods[number] = problem.score_mod(consumer.task().batch, consumer.head_of_cell(first_cell(number), 0));
  }

  __device__ void start(const Tile& tile) {
    if (kHeadChanges) mods[0] = problem.score_mod(consumer.task().batch, consumer.head_of_cell(0, tile.repeat));
  }

  __device__ void modify(const Cells& cells, float (&scores)[kCells]) const {
    float terms[kCells];
#pragma unroll
    for (int cell = 0; kHasScoreMod && cell < kCells; cell++) {
      const auto [row, key] = cells.pair_at(twin(cell));
      const ScoreMod& mod = mods[head_number(cell)];
      if constexpr (kHasSlopes) {
        scores[cell] = mod.value(unmodified(scores[cell]), row, key);
      } else {
        terms[cell] = twin(cell) < cell ? terms[twin(cell)] : mod.value(-0.f, row, key);
        scores[cell] = fmaf(scores[cell], kHasBias ? 1 : problem.scale, terms[cell]);
      }
    }
  }

  // As `modify`, and multiplies `factors` by the slopes. Times its probability, each is its new score's gradient.
  template <typename PerCell>
  __device__ void differentiate(Cells& cells, float (&scores)[kCells], float (&factors)[kCells], const PerCell& lse2s) {
    if (!kHasSlopes) return modify(cells, scores);
#pragma unroll
    for (int step = 0; step < kCells; step++) {
      const int cell = along_diagonals(step);
      const auto [row, key] = cells.pair_at(twin(cell));
      ScoreMod& mod = mods[head_number(cell)];
      const float score = unmodified(scores[cell]);
      const auto [modified, slope] = mod.with_slopes(score, row, key);
      if (ScoreMod::kCanHide && kIsBeyondRepair) cells.hide_if(cell, modified == -infinity());
      if (kLearns && cells.is_visible(cell) && learns_from(lse2s[cell]))
        mod.add_gradients(score, row, key, fast_exp2(fmaf(modified, kLog2E, -lse2s[cell])) * factors[cell], sink);
      scores[cell] = modified, factors[cell] *= slope;
    }
    cells.hide(factors, 0);
  }

  // For a function that only adds, from the scores' gradients. Those of hidden cells are zeros.
  template <typename PerCell>
  __device__ void learn(const Cells& cells, const float (&grads)[kCells], const PerCell& lse2s) {
    if (!kLearns) return;
    float trusted[kCells];
#pragma unroll
    for (int cell = 0; cell < kCells; cell++) trusted[cell] = learns_from(lse2s[cell]) ? grads[cell] : 0;
    if constexpr (kSharesDiagonals) {
      const int row = uniform(cells.pair_at(0).row), key = uniform(cells.pair_at(0).key);
      sum_diagonals(trusted, [&](int column, float sum) { teach(mods[0], {row, key + column}, sum); });
    } else {
#pragma unroll
      for (int step = 0; step < kCells; step++) {
        const int cell = along_diagonals(step);
        teach(mods[head_number(cell)], cells.pair_at(cell), trusted[cell]);
      }
    }
  }

  // After the task's last tile.
  __device__ void flush() {
#pragma unroll
    for (int number = 0; kLearns && number < kHeads; number++) mods[number].flush(sink);
    sink.flush();
  }

 private:
  static constexpr bool kSharesDiagonals = kHasDiagonals && ScoreMod::kGoesByDistance;

  // The first of the thread's cells that the function can tell from this one only by its score.
  __device__ static constexpr int twin(int cell) { return kSharesDiagonals ? first_on_diagonal(cell) : cell; }

  __device__ void teach(ScoreMod& mod, Cells::Pair pair, float grad) {
    if (grad != 0) mod.add_gradients(0, pair.row, pair.key, grad, sink);
  }

  // A cell's own gradient is safe from the NaN of others, so the repair adds only those of rows that are not trusted.
  __device__ bool learns_from(float lse2) const { return consumer.role == 0 && !isnan(lse2); }

  __device__ float unmodified(float cell) const {
    return kHasBias ? cell : masked_score(cell, problem.scale, 0.f, true);
  }

  // An order in which a cell is followed by the one eight rows down and eight columns on.
  __device__ static constexpr int along_diagonals(int step) {
    const int group = (step / 4 + step % 2) % (kCells / 4);
    return kLearns ? 4 * group + step % 2 * 2 + step / 2 % 2 : step;
  }
};
