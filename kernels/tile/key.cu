// The tile engine's key pass, over the transposed plan: grad_key += score_grads^T Q and grad_value += weights^T dO.
//
// With SCATTER, over a listed plan, it also adds each tile's query gradients to float32 sums, and there is no query
// pass. Where rows pick whole blocks of keys for many heads, its tiles are full, whereas those of the rows are thin.
// With RELAYS it does so for long rows, in a fixed order: see sm90/relay.cuh.
#include "tile/roles.cuh"
#include "tile/scatter.cuh"
#include "tile/sm90/relay.cuh"
#include "tile/sm90/rounding.cuh"

// The values of this thread's columns, by cell. They are read at once, unless other work needs the registers.
class PerColumn {
  static constexpr bool kReadsAhead = BACK_END == 90 && kKeyDim + kValueDim <= 256 && !kMasksCells && !kHasBias &&
                                      !kHasDropout && !kHasScoreMod && !kScatter;
  const float* values;
  float2 pairs[kCells / 4];

  __device__ float2 read(int pair) const { return *reinterpret_cast<const float2*>(values + column_of(4 * pair)); }

 public:
  __device__ explicit PerColumn(const float* values) : values(values) {
#pragma unroll
    for (int pair = 0; kReadsAhead && pair < kCells / 4; pair++) pairs[pair] = read(pair);
  }

  __device__ float operator[](int cell) const {
    const float2 pair = kReadsAhead ? pairs[cell / 4] : read(cell / 4);
    return cell % 2 ? pair.y : pair.x;
  }
};

struct ColumnTerms {
  const StageMetadata& metadata;

  __device__ PerColumn lse2s() const { return PerColumn(metadata.lse2); }
  __device__ PerColumn deltas() const { return PerColumn(metadata.delta); }
};

constexpr int kKeySums = sums_for(kKeyDim), kValueSums = sums_for(kValueDim);

#if SCATTER
// Adds score_grads^T K to the sums of this thread's two columns. Those of padding are zeros.
__device__ inline void scatter_tile(const QuerySums& to, const Consumer& consumer, const Tile& tile,
                                    const TileGradients& found, const int (&rows)[2]) {
  if (!stash_cells(consumer, tile, found)) return;
  float sums[kKeySums];
  multiply_transposed(sums, consumer.stash().matrices[0], consumer.held_key_like());
#pragma unroll
  for (int side = 0; side < 2; side++) {
    const int head = consumer.task().unit * kColumnPack + own_row(side) % kColumnPack;
    QuerySums::add(to.at(consumer.task().batch, head, rows[side]), lane_in_quad(), sums + 2 * side);
  }
}
#else
__device__ inline void scatter_tile(const QuerySums&, const Consumer&, const Tile&, const TileGradients&,
                                    const int (&)[2]) {}
#endif

// One consumer's part of a task: both gradients, or that of its role.
template <bool kOfKeys, bool kOfValues>
__device__ inline void find_gradients(const Problem& problem, const Gradients& grads, const TilePlan& plan,
                                      const KeySums& key_sums, Consumer& consumer) {
  const OwnLines own(problem, plan, consumer);
  CellMods mods(problem, grads, consumer);
  float keys[kKeySums] = {}, values[kValueSums] = {};
  QueryRelay relay(consumer);
  const auto pin_sums = [&] {
    if (kOfKeys) pin(keys);
    if (kOfValues) pin(values);
  };
  consumer.for_each_tile([&](const Tile& tile) {
    if (tile.is_empty) return relay.skip_tile();
    const ColumnTerms terms = {consumer.metadata()};
    TileGradients found;
    pin_sums();
    if constexpr (!kOfKeys) {
      add_value_gradients(values, own, mods, tile, terms.lse2s());
    } else if constexpr (!kOfValues) {
      add_key_gradients(keys, own, tile, terms.deltas());
    } else {
      found.find(own, mods, grads, tile, terms, [&](int half) {
        relay.stash(found.score_grads[half], half);
        if (half == kHalves - 1) consumer.pass_turn(), relay.begin_tile();
        begin_products();
        issue_weighted_half(keys, found.score_grads[half], consumer.streamed().key_like(), half);
        issue_weighted_half(values, found.weights[half], consumer.streamed().value_like(), half);
      });
    }
    if (kRelays) return relay.finish_tile(), pin_sums();
    const int* const columns = consumer.metadata().columns;
    const int rows[2] = {kScatter ? columns[own_row(0)] : 0, kScatter ? columns[own_row(1)] : 0};
    wait_for_products();
    pin_sums();
    consumer.release_stage();
    scatter_tile(plan.query_sums, consumer, tile, found, rows);
    if (kScatter && tile.is_last) consumer.release_held();
  });
  relay.finish_task();

  const auto make_row = [&](const Site& site) { return KeyGradientRow(problem, grads, site); };
  const bool is_sound = is_finite(checksum(keys) + checksum(values));
  if (needs_repair(consumer, kRoles > 1 ? in_both_roles<kOfKeys>(consumer, is_sound) : is_sound)) {
    if (kScatter) redo_rows(plan, consumer, make_row, [&](const KeyGradientRow& row, int) { row.add_to(key_sums); });
    else if (kOfValues) repair_rows(plan, consumer, make_row);
  } else if constexpr (kScatter) {
    const int batch = consumer.task().batch, head = consumer.task().unit * kColumnPack / problem.heads_per_key;
    const int lines[2] = {consumer.site(own_row(0)).line, consumer.site(own_row(1)).line};
    add_to_keys<kKeyDim>(key_sums.key.at(batch, head), key_sums.key.row_stride, lines, keys, problem.scale);
    add_to_keys<kValueDim>(key_sums.value.at(batch, head), key_sums.value.row_stride, lines, values, 1);
  } else {
    if (kOfKeys) store_gradient<kKeyDim>(grads.key, keys, problem.scale, plan, consumer);
    if (kOfValues) store_gradient<kValueDim>(grads.value, values, 1, plan, consumer, kKeyDim);
  }
  round_query_sums(problem, grads, plan, consumer);
}

extern "C" __global__ void __launch_bounds__(kThreads, kBlocks)
    tile_key(const __grid_constant__ Problem problem, const __grid_constant__ Gradients grads,
             const __grid_constant__ TilePlan plan, const __grid_constant__ KeySums key_sums) {
  run_block(problem, grads, plan, [&](Consumer& consumer) {
    if constexpr (kRoles == 1) find_gradients<true, true>(problem, grads, plan, key_sums, consumer);
    else if (consumer.role > 0) find_gradients<true, false>(problem, grads, plan, key_sums, consumer);
    else find_gradients<false, true>(problem, grads, plan, key_sums, consumer);
  });
}
