// Takes a leaf through the formula, one block after another. block.h defines blocks and spans.

enum {
  BYTES_AHEAD = 8192,     // How far listed rows are prefetched, summed over all arrays.
  MOST_LINES_AHEAD = 48,  // This limits that for narrow rows.
};

typedef struct {
  Block block;
  summed_term grad[SPAN] ALIGNED;
  const summed_term *line_grads[LANES];  // Later stages use the gradient that the first has read.
  int64_t run;                           // In a step on all rows, the next listed row.
} Workspace;

typedef struct {
  int64_t run, column;
} ListedPlace;

INLINE ListedPlace listed_place(const Leaf *leaf, int64_t slab) {
  const int64_t in_row = ROW_IS_SLAB ? 1 : width_of(leaf) / slab_size(leaf);
  return (ListedPlace){slab / in_row, slab % in_row * slab_size(leaf)};
}

// Returns the index in the table of a slab's first element.
INLINE int64_t stored_at(const Leaf *leaf, int64_t slab) {
  if (VISITS != LISTED_ROWS) return slab * slab_size(leaf);
  const ListedPlace place = listed_place(leaf, slab);
  return row_of_run(leaf, place.run) * width_of(leaf) + place.column;
}

// Where there are row slots, each line is a row.
INLINE int64_t row_of_line(const Leaf *leaf, int64_t line) {
  return VISITS == LISTED_ROWS ? row_of_run(leaf, line) : line;
}

INLINE int64_t slabs_ahead(const Leaf *leaf) {
  int64_t bytes = 0;
  EACH_ARRAY(k) bytes += ARRAY[k].read && !ARRAY[k].per_row ? ARRAY[k].size : 0;
  bytes = bytes * slab_size(leaf) + 1;
  return least(divide_up(BYTES_AHEAD, bytes), MOST_LINES_AHEAD);
}

INLINE void prefetch_elements(const Leaf *leaf, int64_t start, int count) {
  EACH_ARRAY(k) {
    const int size = ARRAY[k].size;
    if (ARRAY[k].read && !ARRAY[k].per_row)
      prefetch(leaf->arrays[k] + start * size, count * size, ARRAY[k].written);
  }
}

INLINE void prefetch_listed(const Leaf *leaf, int64_t slab, int64_t offset, int count) {
  prefetch_elements(leaf, stored_at(leaf, least(slab, leaf->slabs - 1)) + offset, count);
}

// Runs one stage on the `count` elements that begin `offset` into a slab.
INLINE void run_span(const Leaf *leaf, Workspace *space, int stage, int64_t slab, int64_t offset,
                     int count, int line) {
  const int64_t stored = stored_at(leaf, slab) + offset, visited = slab * slab_size(leaf) + offset;
  const bool is_read_once = IS_WHOLE && STAGES > 1;
  Span span = {.line = line, .count = count, .kept_at = is_read_once ? line * count : 0};
  span.index = leaf->first_row * width_of(leaf) + stored;
  EACH_ARRAY(k) {
    const bool is_update = RETURNS_UPDATE && k == OUTPUT;
    const int64_t start = is_update ? visited : stored;
    if (!ARRAY[k].per_row) span.at[k] = leaf->arrays[k] + start * ARRAY[k].size;
  }

  if (stage == STAGES - 1 && VISITS == LISTED_ROWS)  // The first stage waits for the gradient.
    prefetch_listed(leaf, slab + slabs_ahead(leaf), offset, count);
  if (stage == 0 || !is_read_once) {
    summed_term *buffer = space->grad + span.kept_at;
    if (VISITS == DENSE) {
      span.grad = dense_gradient(leaf, buffer, stored, count);
    } else if (VISITS == ALL_ROWS) {
      span.grad = among_zeros(leaf, buffer, &space->run, stored, count);
    } else {
      const ListedPlace place = listed_place(leaf, slab);
      sum_run(leaf, buffer, place.run, place.column + offset, count);
      span.grad = buffer;
    }
    if (is_read_once) space->line_grads[line] = span.grad;
  } else {
    span.grad = space->line_grads[line];
  }
  on_elements(stage, &space->block, &span);
}

INLINE void run_stage(const Leaf *leaf, Workspace *space, int stage, int64_t first_line) {
  const int64_t length = length_of(leaf), inner = inner_of(leaf);
  const int64_t slab = first_line / inner, column = first_line % inner;
  const int lines = space->block.lines;
  if (VISITS == ALL_ROWS) {
    const int64_t row = (slab * slab_size(leaf) + column) / width_of(leaf);
    if (space->run > 0 && row_of_run(leaf, space->run - 1) >= row)  // It has gone too far.
      space->run = first_from(leaf->runs.ids, leaf->runs.count, leaf->first_row + row);
  }
  on_lines(stage, &space->block);
  if (ACROSS) {
    for (int64_t i = 0; i < length; i++)
      run_span(leaf, space, stage, slab, i * inner + column, lines, 0);
  } else if (IS_WHOLE) {
    for (int i = 0; i < lines; i++) run_span(leaf, space, stage, slab + i, 0, length, i);
  } else {
    for (int64_t done = 0; done < length; done += SPAN)
      run_span(leaf, space, stage, slab, done, least(SPAN, length - done), 0);
  }
}

INLINE void read_row_slots(const Leaf *leaf, Block *block, int64_t first_line) {
  for (int i = 0; i < block->lines; i++) {
    const int64_t row = row_of_line(leaf, first_line + i);
    if (IS_SALTED) block->row_index[i] = (leaf->first_row + row) * width_of(leaf);
    EACH_ARRAY(k) {
      const int size = ARRAY[k].size;
      if (!ARRAY[k].per_row) continue;
      memcpy((char *)block->old_slots[k] + i * size, leaf->arrays[k] + row * size, size);
      if (VISITS != LISTED_ROWS) continue;
      const int64_t later = least(first_line + i + 2 * LINES, leaf->slabs - 1);
      prefetch_line(leaf->arrays[k] + row_of_run(leaf, later) * size, ARRAY[k].written);
    }
  }
}

INLINE void write_row_slots(const Leaf *leaf, const Block *block, int64_t first_line) {
  for (int i = 0; i < block->lines; i++) {
    const int64_t row = row_of_line(leaf, first_line + i);
    EACH_ARRAY(k) {
      const int size = ARRAY[k].size;
      if (ARRAY[k].per_row && ARRAY[k].written)
        memcpy(leaf->arrays[k] + row * size, (const char *)block->new_slots[k] + i * size, size);
    }
  }
}

INLINE int64_t blocks_in_slab(const Leaf *leaf) { return divide_up(inner_of(leaf), LINES); }

static int64_t count_blocks(const Leaf *leaf) {
  return ACROSS ? leaf->slabs * blocks_in_slab(leaf) : divide_up(leaf->slabs, lines_in_block(leaf));
}

INLINE void update_block(const Leaf *leaf, Workspace *space, int64_t index) {
  Block *block = &space->block;
  int64_t first_line = index * lines_in_block(leaf);
  block->lines = least(lines_in_block(leaf), leaf->slabs - first_line);
  if (ACROSS) {
    const int64_t column = index % blocks_in_slab(leaf) * LINES;
    first_line = index / blocks_in_slab(leaf) * inner_of(leaf) + column;
    block->lines = least(LINES, inner_of(leaf) - column);
  }
  for (int k = 0; k < SUMS; k++) EACH_LINE(i, block) block->sums[k][i] = EMPTY_SUM[k];

  if (HAS_ROW_SLOTS) read_row_slots(leaf, block, first_line);
#pragma GCC unroll 16
  for (int stage = 0; stage < STAGES; stage++) run_stage(leaf, space, stage, first_line);
  if (HAS_ROW_SLOTS) write_row_slots(leaf, block, first_line);
}

// What all the leaves of a step share.
typedef struct {
  const real *floats, *history;
  const u32 *integers;
} Scalars;

// A chunk is a range of blocks that one thread updates.
static void update_chunk(const Leaf *shared, Scalars scalars, int64_t chunk) {
  const Leaf own = *shared, *leaf = &own;  // The compiler can see that no write changes a copy.
  Workspace space;
  space.run = leaf->runs.count;
  Block *block = &space.block;
  block->floats = scalars.floats;
  block->history = scalars.history;
  block->integers = scalars.integers;
  block->salt = leaf->salt;
  block->group_size = length_of(leaf);
  // Loops over lines also compute the lanes beyond the last.
  if (HAS_ROW_SLOTS) memset(block->old_slots, 0, sizeof block->old_slots);
  find_constants(block);

  const int64_t first = chunk * leaf->blocks / leaf->chunks;
  const int64_t end = (chunk + 1) * leaf->blocks / leaf->chunks;
  if (VISITS == LISTED_ROWS && !ACROSS && first < end) {
    for (int64_t i = 0; i < slabs_ahead(leaf); i++)
      prefetch_listed(leaf, first * lines_in_block(leaf) + i, 0, least(length_of(leaf), SPAN));
  }
  for (int64_t index = first; index < end; index++) update_block(leaf, &space, index);
}
