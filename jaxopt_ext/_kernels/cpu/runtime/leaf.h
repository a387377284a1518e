// One leaf's arrays, and how the rows that a step visits are cut into tiles and chunks.
//
// tile.h defines tiles and lines. A chunk is a range of tiles that one thread updates.

// The gradient is dense; or it lists rows, and the step visits only those, or else all rows.
enum { DENSE, LISTED_ROWS, ALL_ROWS };

enum { OUTPUT = 0 };  // The index of the new parameter, or of the update, among the arrays.

enum {
  WIDEST_TILE = 256,     // The most columns of a tile, if its lines are strided.
  ROWS_IN_TILE = 64,     // The most listed rows of a tile, and so the most that are prefetched.
  LONGEST_LEAP = 16384,  // So many elements ahead, a prefetch is still in cache when needed.
};

// The sizes of a leaf, which call.py passes in this order.
typedef struct {
  int64_t kind;
  int64_t rows, all_rows, width;  // This device holds `rows` of the table's `all_rows`.
  int64_t length, inner;          // The elements of a line, and the stride between them.
  int64_t bags;                   // The rows of a pooled gradient, or else -1.
} Geometry;

typedef struct {
  Geometry is;
  u32 salt;
  int64_t first_row;  // The id of the first row that this device holds.
  const stored_term *grad;
  const i32 *ids, *bags;       // For a pooled gradient, `bags` has each id's row of `grad`.
  // Each id's factor in a pooled gradient. It is NULL if all equal `weight`, and then the
  // `position` of each entry of `runs` is its row of `grad`, so that `bags` need not be read.
  const summed_term *weights;
  summed_term weight;
  int64_t id_count;
  char *arrays[ARRAYS];
  i32 *merged_ids;  // The result for the distinct ids, if the update is returned as rows.

  int64_t first_chunk, chunks;  // Its range among the step's chunks, which threads take one by one.
  void *run_memory;

  _Atomic bool is_prepared;  // It turns true once the fields below are set.
  Runs runs;

  // The elements that the step visits are seen as an array [slabs][length][inner], whose lines run
  // along the middle axis. A full tile is a block [outers][depth][columns] of that array.
  int64_t slabs;
  int outers, depth, columns;
  int64_t tiles_across, tiles;
  int64_t ahead;  // How far it prefetches: in listed rows, or else in elements.
} Leaf;

INLINE int64_t row_of_run(const Leaf *leaf, int64_t run) {
  return leaf->runs.ids[run] - leaf->first_row;
}

static bool are_equal(const summed_term *numbers, int64_t count) {
  return count > 0 && memcmp(numbers, numbers + 1, (count - 1) * sizeof *numbers) == 0;
}

// Finds the runs of equal ids, and keeps those whose rows this device holds. If the update is
// returned as rows, this zeroes the ones that no tile will write: other devices' rows, and padding.
static void list_rows(Leaf *leaf) {
  if (leaf->weights && are_equal(leaf->weights, leaf->id_count)) {
    leaf->weight = *leaf->weights;
    leaf->weights = NULL;
  }
  const i32 *bags = leaf->weights ? NULL : leaf->bags;
  Runs all = find_runs(leaf->ids, bags, leaf->id_count, leaf->is.all_rows, leaf->run_memory);
  int64_t first = first_run_from(&all, leaf->first_row);
  int64_t end = first_run_from(&all, leaf->first_row + leaf->is.rows);
  leaf->runs = (Runs){end - first, all.ids + first, all.starts + first, all.entries};
  if (!leaf->merged_ids) return;

  memcpy(leaf->merged_ids, all.ids, all.count * sizeof(i32));
  memset(leaf->merged_ids + all.count, -1, (leaf->id_count - all.count) * sizeof(i32));
  char *update = leaf->arrays[OUTPUT];
  int64_t row_bytes = leaf->is.width * ARRAY[OUTPUT].size;
  memset(update, 0, first * row_bytes);
  memset(update + end * row_bytes, 0, (leaf->id_count - end) * row_bytes);
  leaf->arrays[OUTPUT] = update + first * row_bytes;
}

INLINE int64_t elements_of_lines(const Leaf *leaf) {
  return leaf->outers * leaf->is.length * leaf->is.inner;
}

INLINE bool prefetches_lines(const Leaf *leaf) { return elements_of_lines(leaf) <= LONGEST_LEAP; }

// Returns whether every stage prefetches, and not only the last. A busy processor drops some
// prefetches, so repeating them helps. But if lines span several tiles and are prefetched a whole
// line ahead, an early stage has too little arithmetic to hide the wait for memory.
INLINE bool prefetches_early(const Leaf *leaf) {
  return leaf->depth == leaf->is.length || !prefetches_lines(leaf);
}

static int64_t distance_ahead(const Leaf *leaf) {
  if (leaf->is.kind == LISTED_ROWS)
    return prefetches_lines(leaf) ? divide_up(elements_of_lines(leaf), leaf->is.width) : 0;
  return prefetches_lines(leaf) ? elements_of_lines(leaf) : 2 * leaf->depth * leaf->is.inner;
}

// Estimates the work before the ids are sorted, and so assumes that none repeats.
static int64_t cost_of(const Leaf *leaf) {
  if (leaf->is.kind != LISTED_ROWS) return leaf->is.rows * leaf->is.width;
  return leaf->id_count * (leaf->is.width + COST_OF_ROW);
}

// Chooses the shape of the tiles. It must not depend on the number of threads, or the bits would.
static void cut(Leaf *leaf) {
  const Geometry is = leaf->is;
  const bool listed = is.kind == LISTED_ROWS;
  const int64_t slab = is.length * is.inner, rows = listed ? leaf->runs.count : is.rows;
  leaf->slabs = rows * is.width / slab;
  if (slab <= TILE) {
    int64_t outers = (listed ? least(TILE, ROWS_IN_TILE * is.width) : TILE) / slab;
    leaf->outers = outers < LANES ? outers : outers - outers % LANES;
    leaf->depth = is.length;
    leaf->columns = is.inner;
  } else {
    leaf->outers = 1;
    leaf->columns = least(is.inner, WIDEST_TILE);
    leaf->depth = least(is.length, TILE / leaf->columns);
  }
  leaf->ahead = distance_ahead(leaf);
  leaf->tiles_across = divide_up(is.inner, leaf->columns);
  leaf->tiles = divide_up(leaf->slabs, leaf->outers) * leaf->tiles_across;
}
