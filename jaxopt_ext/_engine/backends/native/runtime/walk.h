// Brings each tile of a leaf to the formula, and puts the result back.

enum { CACHE_LINE = 64, PREFETCHED_BYTES = 1024, ENTRIES_AHEAD = 8 };

// Elements that lie side by side both in the tile and in the tables.
typedef struct {
  int64_t visited;  // The index of the first among the visited elements,
  int64_t stored;   // and in a table.
  int64_t run, column;  // For listed rows.
  int count;
} Segment;

typedef struct {
  Tile tile;
  int segment_count;
  Segment segments[TILE];
  Buffer grad, old[ARRAYS], new[ARRAYS];
} Workspace;

#define EACH_ARRAY(k) _Pragma("GCC unroll 16") for (int k = 0; k < ARRAYS; k++)
#define EACH_SEGMENT(segment, at, space)                                                    \
  for (const Segment *segment = (space)->segments, *end = segment + (space)->segment_count; \
       segment < end; at += segment++->count)

static void add_range(const Leaf *leaf, Workspace *space, int64_t start, int count) {
  if (leaf->is.kind != LISTED_ROWS) {
    space->segments[space->segment_count++] = (Segment){start, start, .count = count};
    return;
  }
  const int64_t width = leaf->is.width;
  for (int64_t run = start / width, column = start % width; count; run++, column = 0) {
    int taken = least(count, width - column);
    int64_t stored = row_of_run(leaf, run) * width + column;
    space->segments[space->segment_count++] = (Segment){start, stored, run, column, taken};
    start += taken;
    count -= taken;
  }
}

static void find_segments(const Leaf *leaf, Workspace *space, int64_t start) {
  const Tile *tile = &space->tile;
  space->segment_count = 0;
  if (tile->columns == leaf->is.inner) {
    add_range(leaf, space, start, tile->elements);
    return;
  }
  for (int i = 0; i < tile->depth; i++)
    add_range(leaf, space, start + i * leaf->is.inner, tile->columns);
}

INLINE void prefetch(const void *start, int64_t bytes) {
  const uintptr_t end = (uintptr_t)start + least(bytes, PREFETCHED_BYTES);
  for (uintptr_t line = (uintptr_t)start & -CACHE_LINE; line < end; line += CACHE_LINE)
    __builtin_prefetch((const void *)line);
}

INLINE const stored_grad *row_of_entry(const Leaf *leaf, int64_t entry) {
  return leaf->grad + leaf->runs.entries[entry].position * leaf->is.width;
}

INLINE void prefetch_run(const Leaf *leaf, int64_t run) {
  if (run >= leaf->runs.count) return;
  const int64_t row = row_of_run(leaf, run);
  EACH_ARRAY(k) {
    int64_t bytes = ARRAY[k].size * (ARRAY[k].per_row ? 1 : leaf->is.width);
    if (ARRAY[k].read) prefetch(leaf->arrays[k] + row * bytes, bytes);
  }
  prefetch(row_of_entry(leaf, leaf->runs.starts[run]), leaf->is.width * sizeof(stored_grad));
}

INLINE void copy(void *to, const void *from, int64_t count, int size) {
  if (count == 1) memcpy(to, from, size);  // One move, where a call would cost far more.
  else memcpy(to, from, count * size);
}

INLINE void widen(summed_grad *restrict to, const stored_grad *restrict from, int count) {
  if (sizeof *to == sizeof *from) {
    copy(to, from, count, sizeof *to);
    return;
  }
#pragma omp simd
  for (int i = 0; i < count; i++) to[i] = WIDEN_GRAD(from[i]);
}

// Sums `count` columns of a run's rows, in the order in which their ids were given.
static void sum_run(const Leaf *leaf, summed_grad *restrict sum, int64_t run, int64_t column,
                    int count) {
  const int64_t start = leaf->runs.starts[run], end = leaf->runs.starts[run + 1];
  widen(sum, row_of_entry(leaf, start) + column, count);
  for (int64_t entry = start + 1; entry < end; entry++) {
    if (entry + ENTRIES_AHEAD < end)
      prefetch(row_of_entry(leaf, entry + ENTRIES_AHEAD) + column, count * sizeof(stored_grad));
    const stored_grad *restrict repeat = row_of_entry(leaf, entry) + column;
#pragma omp simd
    for (int i = 0; i < count; i++) sum[i] += WIDEN_GRAD(repeat[i]);
  }
}

// For lazy=False: zeros, but for the listed rows that the segment overlaps.
static void sum_overlapping_runs(const Leaf *leaf, summed_grad *grad, const Segment *segment) {
  const int64_t width = leaf->is.width, start = segment->stored, end = start + segment->count;
  memset(grad, 0, segment->count * sizeof *grad);
  int64_t run = first_run_from(&leaf->runs, leaf->first_row + start / width);
  for (; run < leaf->runs.count && row_of_run(leaf, run) * width < end; run++) {
    int64_t row_start = row_of_run(leaf, run) * width;
    int64_t from = row_start > start ? row_start : start, to = least(row_start + width, end);
    sum_run(leaf, grad + (from - start), run, from - row_start, to - from);
  }
}

// Whether the formula can work on the arrays themselves, without running past the tile.
INLINE bool is_in_place(const Workspace *space) {
  return space->segment_count == 1 && space->tile.elements % LANES == 0;
}

INLINE char *place(const Leaf *leaf, int k, const Segment *segment) {
  return leaf->arrays[k] + (RETURNS_UPDATE && k == OUTPUT ? segment->visited : segment->stored) * ARRAY[k].size;
}

static void read_elements(const Leaf *leaf, Workspace *space, int64_t rows_ahead) {
  Tile *tile = &space->tile;
  const bool in_place = is_in_place(space);
  const bool grad_is_ready = in_place && leaf->is.kind == DENSE && sizeof(stored_grad) > 2;
  tile->at.grad = grad_is_ready ? (const void *)(leaf->grad + space->segments->stored) : space->grad;
  EACH_ARRAY(k) {
    if (ARRAY[k].per_row) continue;
    tile->at.old[k] = tile->at.new[k] = in_place ? place(leaf, k, space->segments) : (char *)space->old[k];
  }

  int at = 0;
  EACH_SEGMENT(segment, at, space) {
    summed_grad *grad = (summed_grad *)space->grad + at;
    if (leaf->is.kind == LISTED_ROWS) {
      if (segment->column == 0) prefetch_run(leaf, segment->run + rows_ahead);
      sum_run(leaf, grad, segment->run, segment->column, segment->count);
    } else if (leaf->is.kind == ALL_ROWS) {
      sum_overlapping_runs(leaf, grad, segment);
    } else if (!grad_is_ready) {
      widen(grad, leaf->grad + segment->stored, segment->count);
    }
    EACH_ARRAY(k) {
      if (in_place || ARRAY[k].per_row || !ARRAY[k].read) continue;
      char *to = (char *)space->old[k] + at * ARRAY[k].size;
      copy(to, place(leaf, k, segment), segment->count, ARRAY[k].size);
    }
    if (ROUNDS) {
      u32 *positions = (u32 *)tile->element_position + at;
      u32 start = (u32)(leaf->first_row * leaf->is.width + segment->stored);
      EACH(i, segment->count) positions[i] = start + (u32)i;
    }
  }
}

static void write_elements(const Leaf *leaf, const Workspace *space) {
  if (is_in_place(space)) return;
  int at = 0;
  EACH_SEGMENT(segment, at, space) {
    EACH_ARRAY(k) {
      if (ARRAY[k].per_row || !ARRAY[k].written) continue;
      const char *from = (const char *)space->old[k] + at * ARRAY[k].size;
      copy(place(leaf, k, segment), from, segment->count, ARRAY[k].size);
    }
  }
}

// Where there are row slots, each line is a row.
INLINE int64_t row_of_line(const Leaf *leaf, int64_t line) {
  return leaf->is.kind == LISTED_ROWS ? row_of_run(leaf, line) : line;
}

INLINE void read_row_slots(const Leaf *leaf, Workspace *space, int64_t first_line) {
  for (int i = 0; HAS_ROW_SLOTS && i < space->tile.lines; i++) {
    int64_t row = row_of_line(leaf, first_line + i);
    ((u32 *)space->tile.row_position)[i] = (u32)((leaf->first_row + row) * leaf->is.width);
    EACH_ARRAY(k) {
      int size = ARRAY[k].size;
      if (ARRAY[k].per_row) memcpy((char *)space->old[k] + i * size, leaf->arrays[k] + row * size, size);
    }
  }
}

INLINE void write_row_slots(const Leaf *leaf, const Workspace *space, int64_t first_line) {
  for (int i = 0; HAS_ROW_SLOTS && i < space->tile.lines; i++) {
    int64_t row = row_of_line(leaf, first_line + i);
    EACH_ARRAY(k) {
      int size = ARRAY[k].size;
      if (ARRAY[k].per_row) memcpy(leaf->arrays[k] + row * size, (char *)space->new[k] + i * size, size);
    }
  }
}

// Each stage but the last only takes sums. Lines too long for a tile are read again for each.
static void update_lines(const Leaf *leaf, Workspace *space, int64_t index, int64_t rows_ahead) {
  const int64_t length = leaf->is.length, inner = leaf->is.inner;
  const int64_t outer = index / leaf->tiles_across * leaf->outers;
  const int64_t column = index % leaf->tiles_across * leaf->columns;
  Tile *tile = &space->tile;
  tile->outers = least(leaf->outers, leaf->outer - outer);
  tile->columns = least(leaf->columns, inner - column);
  tile->lines = tile->outers * tile->columns;
  for (int i = 0; i < SUMS; i++) memset(tile->sums[i], 0, tile->lines * sizeof(real));

  read_row_slots(leaf, space, outer);
  for (int stage = 0; stage < STAGES; stage++) {
    for (int64_t done = 0; done < length; done += leaf->depth) {
      tile->depth = least(leaf->depth, length - done);
      tile->elements = tile->lines * tile->depth;
      if (stage == 0 || leaf->depth < length) {
        find_segments(leaf, space, (outer * length + done) * inner + column);
        read_elements(leaf, space, rows_ahead);
      }
      formula(stage, tile);
      if (stage == STAGES - 1) write_elements(leaf, space);
    }
  }
  write_row_slots(leaf, space, outer);
}

static void update_chunk(const Leaf *leaf, const real *floats, const u32 *integers, int64_t chunk) {
  Workspace space;
  // Loops read the slack of their buffers, which must hold some value.
  memset(&space.tile, 0, sizeof space.tile);
  memset(space.grad, 0, sizeof space.grad);
  memset(space.old, 0, sizeof space.old);
  space.tile.floats = floats;
  space.tile.integers = integers;
  space.tile.salt = leaf->salt;
  space.tile.group_size = (real)leaf->is.length;
  EACH_ARRAY(k) {
    space.tile.at.old[k] = space.old[k];
    space.tile.at.new[k] = space.new[k];
  }

  const int64_t first = chunk * leaf->tiles_in_chunk;
  const int64_t end = least(first + leaf->tiles_in_chunk, leaf->tiles);
  const int64_t elements_in_tile = leaf->outers * leaf->is.length * leaf->is.inner;
  const int64_t rows_ahead = divide_up(elements_in_tile, leaf->is.width);
  if (leaf->is.kind == LISTED_ROWS) {
    int64_t first_run = first / leaf->tiles_across * elements_in_tile / leaf->is.width;
    for (int64_t i = 0; i < rows_ahead; i++) prefetch_run(leaf, first_run + i);
  }
  for (int64_t index = first; index < end; index++) update_lines(leaf, &space, index, rows_ahead);
}
