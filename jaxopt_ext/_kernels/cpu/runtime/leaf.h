// One leaf's sizes and arrays, and the rows of its gradient.

enum { OUTPUT = 0 };  // The index of the new parameter, or of the update, among the arrays.

// The sizes of a leaf, which layout.py lists in this order. The elements that a step visits are
// seen as an array [slabs][length][inner], whose lines (block.h) run along the middle axis.
typedef struct {
  int64_t rows, width;  // Of the part that this device holds.
  int64_t length, inner;
  int64_t ids, sources;  // The numbers of the gradient's ids, and of the rows that it stores.
} Geometry;

typedef struct {
  Geometry is;
  u32 salt;
  int64_t first_row;  // The id of the first row that this device holds.
  char *arrays[ARRAYS];
  i32 *merged_ids;  // The result for the distinct ids, if the update is returned as rows.

  const stored_term *grad;
  const i32 *source_ids;       // Each id's row of `grad`, if IS_WEIGHTED.
  const summed_term *weights;  // Each id's factor. It is NULL if all equal `weight`.
  summed_term weight;
  Runs runs;  // Those of the rows that this device holds.
  int64_t last_entry;
  Parts *parts;

  int64_t slabs, blocks;
  int64_t first_part, first_chunk, chunks;  // Its tasks among those of the step.
} Leaf;

// If a size is compiled in, the compiler unrolls the loops over it, and keeps a row in registers.
INLINE int64_t width_of(const Leaf *leaf) { return WIDTH ? WIDTH : leaf->is.width; }
INLINE int64_t length_of(const Leaf *leaf) { return LENGTH ? LENGTH : leaf->is.length; }
INLINE int64_t inner_of(const Leaf *leaf) { return ACROSS ? leaf->is.inner : 1; }
INLINE int64_t slab_size(const Leaf *leaf) { return length_of(leaf) * inner_of(leaf); }

INLINE int64_t lines_in_block(const Leaf *leaf) {
  if (ACROSS) return LINES;
  return IS_WHOLE ? least(LINES, SPAN / length_of(leaf)) : 1;
}

INLINE int64_t row_of_run(const Leaf *leaf, int64_t run) {
  return leaf->runs.ids[run] - leaf->first_row;
}

typedef Leaf Terms;

INLINE int64_t position_of(const Leaf *leaf, int64_t index) {
  return leaf->runs.entries[least(index, leaf->last_entry)].position;
}

INLINE Term stored_term_of(const Leaf *leaf, int64_t position, summed_term weight) {
  if (!IS_WEIGHTED) return (Term){leaf->grad + position * width_of(leaf), false, 1};
  return term_at(leaf->grad, leaf->is.sources, width_of(leaf), leaf->source_ids[position], weight);
}

enum { ENTRIES_AHEAD = 16 };

INLINE Term term_of(const Leaf *leaf, int64_t index, int64_t column, int count, void *unused) {
  const int64_t position = leaf->runs.entries[index].position;
  const int64_t later = position_of(leaf, index + ENTRIES_AHEAD);
  if (IS_WEIGHTED)
    __builtin_prefetch(leaf->source_ids + position_of(leaf, index + 2 * ENTRIES_AHEAD));
  prefetch(stored_term_of(leaf, later, 1).row + column, count * sizeof(stored_term), false);
  summed_term weight = leaf->weight;
  if (IS_WEIGHTED && leaf->weights) {
    __builtin_prefetch(leaf->weights + later);
    weight = leaf->weights[position];
  }
  Term term = stored_term_of(leaf, position, weight);
  term.row += column;
  return term;
}

#include "sums.h"

// Returns the gradient of `count` elements from `start` on, for a step on all rows. It is zeros,
// except where they overlap a listed row. `run` is the first that may, and is moved on.
INLINE const summed_term *among_zeros(const Leaf *leaf, summed_term *buffer, int64_t *run,
                                      int64_t start, int count) {
  static const summed_term zeros[SPAN] ALIGNED;
  const int64_t width = width_of(leaf), end = start + count, runs = leaf->runs.count;
  while (*run < runs && (row_of_run(leaf, *run) + 1) * width <= start) ++*run;
  if (*run == runs || row_of_run(leaf, *run) * width >= end) return zeros;
  if (count == width && start % width == 0) {  // The elements are exactly that row.
    sum_run(leaf, buffer, *run, 0, count);
    return buffer;
  }

  memset(buffer, 0, count * sizeof *buffer);
  for (int64_t k = *run; k < runs && row_of_run(leaf, k) * width < end; k++) {
    const int64_t row_start = row_of_run(leaf, k) * width;
    const int64_t from = row_start > start ? row_start : start, to = least(row_start + width, end);
    sum_run(leaf, buffer + (from - start), k, from - row_start, to - from);
  }
  return buffer;
}

INLINE const summed_term *dense_gradient(const Leaf *leaf, summed_term *restrict buffer,
                                         int64_t start, int count) {
  const stored_term *restrict stored = leaf->grad + start;
  if (sizeof(stored_term) == sizeof(summed_term)) return (const void *)stored;
  EACH_COLUMN(i, count) buffer[i] = WIDEN_TERM(stored[i]);
  return buffer;
}
