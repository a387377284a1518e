// Brings each tile of a leaf to the formula, and puts the result back.
//
// A tile is made of segments, each of which is contiguous in memory (tile.h). If all their lengths
// are multiples of LANES, the formula works on the tables themselves. Other tiles are gathered into
// buffers, so that narrow rows fill the vectors too.

typedef struct {
  Tile tile;
  Buffer grad, old[ARRAYS], new[ARRAYS];
  bool gathers;
  Segment *segments_end;
  Segment segments[TILE], gathered;
} Workspace;

// What all the leaves of a step share.
typedef struct {
  const real *floats;
  const u32 *integers;
  const real *history;
} Scalars;

// Adds the segments for `count` visited elements, which the tile holds from `start` on.
static void add_range(const Leaf *leaf, Workspace *space, int64_t visited, int count, int start) {
  const int64_t width = leaf->is.width;
  if (leaf->is.kind != LISTED_ROWS) {
    *space->segments_end++ =
        (Segment){.start = start, .count = count, .visited = visited, .stored = visited};
    space->gathers |= count % LANES != 0;
    return;
  }
  Segment *segment = space->segments_end;
  int all_counts = 0;
  for (int64_t run = visited / width, column = visited % width; count; run++, column = 0) {
    int taken = least(count, width - column);
    int64_t stored = row_of_run(leaf, run) * width + column;
    *segment++ = (Segment){.start = start, .count = taken, .visited = visited, .stored = stored,
                           .run = run, .column = column};
    all_counts |= taken;
    visited += taken, start += taken, count -= taken;
  }
  space->segments_end = segment;
  space->gathers |= all_counts % LANES != 0;
}

static void find_segments(const Leaf *leaf, Workspace *space, int64_t visited) {
  const Tile *tile = &space->tile;
  space->segments_end = space->segments;
  space->gathers = false;
  if (tile->columns == leaf->is.inner) {
    add_range(leaf, space, visited, tile->elements, 0);
    return;
  }
  for (int i = 0; i < tile->depth; i++)
    add_range(leaf, space, visited + i * leaf->is.inner, tile->columns, i * tile->columns);
}

INLINE int64_t run_ahead(const Leaf *leaf, int64_t run) {
  return least(run + leaf->ahead, leaf->runs.count - 1);
}

static void prefetch_run(const Leaf *leaf, int64_t run) {
  const int64_t row = row_of_run(leaf, run);
  EACH_ARRAY(k) {
    int64_t bytes = ARRAY[k].size * leaf->is.width;
    if (ARRAY[k].read && !ARRAY[k].per_row) prefetch(leaf->arrays[k] + row * bytes, bytes);
  }
  prefetch(row_of_entry(leaf, leaf->runs.starts[run]), leaf->is.width * sizeof(stored_term));
  prefetch_repeats(leaf, run);
}

static void point_at_tables(const Leaf *restrict leaf, Workspace *restrict space) {
  Tile *tile = &space->tile;
  EACH_ARRAY(k) {
    if (!ARRAY[k].per_row) tile->at.old[k] = tile->at.new[k] = leaf->arrays[k];
  }
  tile->segments = space->segments;
  tile->segments_end = space->segments_end;
  for (Segment *segment = space->segments; segment < space->segments_end; segment++) {
    segment->grad = ready_gradient(leaf, segment);
    if (!segment->grad) {
      summed_term *buffer = (summed_term *)space->grad + segment->start;
      read_gradient(leaf, segment, buffer);
      segment->grad = buffer;
    }
    if (leaf->is.kind == LISTED_ROWS) {
      const int64_t run = run_ahead(leaf, segment->run);
      if (segment->column == 0) prefetch_repeats(leaf, run);
      segment->next_stored = row_of_run(leaf, run) * leaf->is.width + segment->column;
      segment->next_grad = row_of_entry(leaf, leaf->runs.starts[run]) + segment->column;
    } else {
      const int64_t last = leaf->is.rows * leaf->is.width - segment->count;
      segment->next_stored = least(segment->stored + leaf->ahead, last);
      const bool is_dense = leaf->is.kind == DENSE;
      segment->next_grad = is_dense ? leaf->grad + segment->next_stored : (const void *)space->grad;
    }
  }
}

INLINE char *in_table(const Leaf *leaf, int k, const Segment *segment) {
  const bool is_update = RETURNS_UPDATE && k == OUTPUT;
  return leaf->arrays[k] + (is_update ? segment->visited : segment->stored) * ARRAY[k].size;
}

INLINE char *in_buffer(Workspace *space, int k, const Segment *segment) {
  return (char *)space->old[k] + segment->start * ARRAY[k].size;
}

static void gather(const Leaf *leaf, Workspace *space) {
  Tile *tile = &space->tile;
  summed_term *grad = (summed_term *)space->grad;
  EACH_ARRAY(k) {
    if (!ARRAY[k].per_row) tile->at.old[k] = tile->at.new[k] = space->old[k];
  }
  EACH_SEGMENT(segment, space) {
    if (leaf->is.kind == LISTED_ROWS && segment->column == 0)
      prefetch_run(leaf, run_ahead(leaf, segment->run));
    read_gradient(leaf, segment, grad + segment->start);
    EACH_ARRAY(k) {
      if (!ARRAY[k].read || ARRAY[k].per_row) continue;
      copy(in_buffer(space, k, segment), in_table(leaf, k, segment), segment->count, ARRAY[k].size);
    }
  }
  space->gathered =
      (Segment){.count = tile->elements, .grad = grad, .next_grad = (const void *)grad};
  tile->segments = &space->gathered;
  tile->segments_end = tile->segments + 1;
}

static void scatter(const Leaf *leaf, Workspace *space) {
  EACH_SEGMENT(segment, space) {
    EACH_ARRAY(k) {
      if (!ARRAY[k].written || ARRAY[k].per_row) continue;
      copy(in_table(leaf, k, segment), in_buffer(space, k, segment), segment->count, ARRAY[k].size);
    }
  }
}

static void number_elements(const Leaf *leaf, Workspace *space) {
  EACH_SEGMENT(segment, space) {
    u32 *positions = (u32 *)space->tile.element_index + segment->start;
    const u32 start = (u32)(leaf->first_row * leaf->is.width + segment->stored);
    EACH_STEP(first, segment->count) EACH_LANE(i, first) positions[i] = start + (u32)i;
  }
}

// Where there are row slots, each line is a row.
INLINE int64_t row_of_line(const Leaf *leaf, int64_t line) {
  return leaf->is.kind == LISTED_ROWS ? row_of_run(leaf, line) : line;
}

static void gather_row_slots(const Leaf *leaf, Workspace *space, int64_t first_line) {
  for (int i = 0; i < space->tile.lines; i++) {
    const int64_t line = first_line + i, row = row_of_line(leaf, line);
    const bool listed = leaf->is.kind == LISTED_ROWS;
    const int64_t next = listed ? row_of_run(leaf, run_ahead(leaf, line)) : row;
    ((u32 *)space->tile.row_index)[i] = (u32)((leaf->first_row + row) * leaf->is.width);
    EACH_ARRAY(k) {
      if (!ARRAY[k].per_row) continue;
      const int size = ARRAY[k].size;
      __builtin_prefetch(leaf->arrays[k] + next * size);
      memcpy((char *)space->old[k] + i * size, leaf->arrays[k] + row * size, size);
    }
  }
}

static void scatter_row_slots(const Leaf *leaf, const Workspace *space, int64_t first_line) {
  for (int i = 0; i < space->tile.lines; i++) {
    const int64_t row = row_of_line(leaf, first_line + i);
    EACH_ARRAY(k) {
      if (!ARRAY[k].per_row || !ARRAY[k].written) continue;
      const int size = ARRAY[k].size;
      memcpy(leaf->arrays[k] + row * size, (const char *)space->new[k] + i * size, size);
    }
  }
}

// Runs all stages on one tile's lines. Lines that are longer than a tile are read again for each.
static void update_lines(const Leaf *leaf, Workspace *space, int64_t index) {
  const int64_t length = leaf->is.length, inner = leaf->is.inner;
  const int64_t outer = index / leaf->tiles_across * leaf->outers;
  const int64_t column = index % leaf->tiles_across * leaf->columns;
  Tile *tile = &space->tile;
  tile->outers = least(leaf->outers, leaf->slabs - outer);
  tile->columns = least(leaf->columns, inner - column);
  tile->lines = tile->outers * tile->columns;
  for (int k = 0; k < SUMS; k++)
    EACH_STEP(first, tile->lines) EACH_LANE(i, first) tile->sums[k][i] = EMPTY_SUM[k];

  if (HAS_ROW_SLOTS) gather_row_slots(leaf, space, outer);
  for (int stage = 0; stage < STAGES; stage++) {
    for (int64_t done = 0; done < length; done += leaf->depth) {
      tile->depth = least(leaf->depth, length - done);
      tile->elements = tile->lines * tile->depth;
      if (stage == 0 || leaf->depth < length) {
        find_segments(leaf, space, (outer * length + done) * inner + column);
        if (space->gathers) gather(leaf, space);
        else point_at_tables(leaf, space);
        if (ROUNDS) number_elements(leaf, space);
      }
      formula(stage, tile);
      if (stage == STAGES - 1 && space->gathers) scatter(leaf, space);
    }
  }
  if (HAS_ROW_SLOTS) scatter_row_slots(leaf, space, outer);
}

static void update_chunk(const Leaf *leaf, Scalars scalars, int64_t chunk) {
  Workspace space;
  memset(&space, 0, offsetof(Workspace, new));  // Loops read the slack of their buffers.
  space.tile.floats = scalars.floats;
  space.tile.integers = scalars.integers;
  space.tile.history = scalars.history;
  space.tile.salt = leaf->salt;
  space.tile.prefetches_early = prefetches_early(leaf);
  space.tile.group_size = (real)leaf->is.length;
  EACH_ARRAY(k) {
    space.tile.at.old[k] = space.old[k];
    space.tile.at.new[k] = space.new[k];
  }
  prepare(&space.tile);
  const int64_t first = chunk * leaf->tiles / leaf->chunks;
  const int64_t end = (chunk + 1) * leaf->tiles / leaf->chunks;
  for (int64_t index = first; index < end; index++) update_lines(leaf, &space, index);
}
