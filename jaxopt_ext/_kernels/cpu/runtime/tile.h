// A tile is the few hundred elements of a leaf that a printed formula works on at one time.
//
// A line is the elements that share their row slots and group sums. If the rule has neither, each
// element is its own line.
// A tile holds [outers][depth][columns] elements. `depth` runs along a line, `outers` over the
// leaf's axes before the line's, and `columns` over those after. So a formula is flat loops over
// lines and over elements, whatever the leaf's shape. For example, row-wise Adagrad on rows of 64
// has 8 outers, a depth of 64, and 1 column.

enum {
  LANES = 16,  // Loops run in whole steps of this, and may overrun into their buffers' slack.
  TILE = 512,  // The most elements of a tile.
};

typedef real Buffer[TILE + LANES] __attribute__((aligned(64)));  // It also holds narrower types.

// These point to the arrays themselves, or to buffers into which their elements were gathered.
typedef struct {
  const void *old[ARRAYS];
  void *new[ARRAYS];
} Pointers;

// Elements that lie side by side both in a tile and in the arrays.
typedef struct {
  int start, count;     // Its range in the tile.
  int64_t visited;      // The index of its first element, counting only the rows being updated.
  int64_t stored;       // The index of that element in the table.
  int64_t run, column;  // If only listed rows are updated: its run (runs.h), and its first column.
  const summed_term *grad;
  int64_t next_stored;  // The elements to prefetch while the formula works on this segment.
  const stored_term *next_grad;
} Segment;

typedef struct {
  int outers, depth, columns;
  int lines, elements;
  bool prefetches_early;  // The stages before the last prefetch too.
  const real *floats;  // The step's scalars.
  const u32 *integers;
  const real *history;
  u32 salt;
  real group_size;  // The elements of a whole line; `depth` may be only a part of them.
  double prepared[PREPARED + 1];  // Functions of the scalars that are too slow to repeat per tile.
  Pointers at;
  const Segment *segments, *segments_end;  // They index the arrays `at`.
  Buffer row_index, element_index, sums[SUMS + 1], spare[SPARES + 1];
  Buffer kept[KEPT + 1];  // Costly values that one stage keeps for later ones.
} Tile;

INLINE bool holds_whole_lines(const Tile *tile) { return tile->depth == tile->group_size; }

#define EACH_ARRAY(k) _Pragma("GCC unroll 16") for (int k = 0; k < ARRAYS; k++)
#define EACH_STEP(first, count) for (int64_t first = 0, end = count; first < end; first += LANES)
#define EACH_SEGMENT(segment, owner) \
  for (const Segment *segment = owner->segments; segment < owner->segments_end; segment++)
#define EACH_LANE(i, first) _Pragma("omp simd") for (int64_t i = first; i < first + LANES; i++)

// The formula's loop calls this, so that its arithmetic overlaps with the wait for memory.
INLINE void prefetch_next(const Segment *segment, const Pointers *at, int64_t first) {
  __builtin_prefetch(segment->next_grad + first);
  EACH_ARRAY(k) {
    if (ARRAY[k].read && !ARRAY[k].per_row)
      prefetch_far((const char *)at->old[k] + (segment->next_stored + first) * ARRAY[k].size);
  }
}

// Passes a 32-bit integer through a buffer of `real`. A float32 can hold its bits, not its value.
INLINE real hide_word(u32 x) { return sizeof(real) == sizeof x ? bitcast_u32_f32(x) : (real)x; }
INLINE u32 hidden_word(real x) { return sizeof x == sizeof(u32) ? bitcast_f32_u32(x) : (u32)x; }

// From here on, a step is one round of EACH_STEP, which covers LANES elements. If a line's length
// is a multiple of LANES, `spread` writes the line's value only LANES times, and all steps of the
// line read those. That keeps the buffers in the L1 cache.
INLINE bool steps_share(const Tile *tile) { return tile->columns == 1 && tile->depth % LANES == 0; }

// The rate is 2^16 over the number of steps that share their values. It replaces a slow division.
_Static_assert(TILE / LANES <= 256, "the rate is exact for at most 2^8 steps");
INLINE uint32_t spread_rate(const Tile *tile) {
  return divide_up(1 << 16, steps_share(tile) ? tile->depth / LANES : 1);
}

// Returns where `spread` has put the values for the step that begins at `element`.
INLINE int64_t spread_place(uint32_t rate, uint32_t element) {
  return (element / LANES * rate >> 16) * LANES;
}

// Gives each element the value of its line, in each of `count` buffers.
INLINE void spread(const Tile *tile, Buffer *restrict elements, Buffer *restrict lines, int count) {
  const int64_t outers = tile->outers, columns = tile->columns;
  const int64_t depth = steps_share(tile) ? LANES : tile->depth;
  for (int64_t outer = 0; outer < outers; outer++) {
    if (columns == 1) {
      EACH_STEP(first, depth) {
#pragma GCC unroll 16
        for (int k = 0; k < count; k++) {
          const real value = lines[k][outer];
          EACH_LANE(i, first) elements[k][outer * depth + i] = value;
        }
      }
      continue;
    }
    for (int k = 0; k < count; k++)
      for (int64_t i = outer * depth; i < (outer + 1) * depth; i++)
        memcpy(elements[k] + i * columns, lines[k] + outer * columns, columns * sizeof(real));
  }
}

// Sums in an order that depends on neither the processor nor the compiler.
INLINE real total(const real *terms, int count) {
  real sum = 0;
  int done = 0;
  if (count >= LANES) {
    typedef real Quarter __attribute__((vector_size(LANES / 4 * sizeof(real))));
    Quarter sums[4] = {{0}}, next;
    for (; done + LANES <= count; done += LANES) {
#pragma GCC unroll 4
      for (int i = 0; i < 4; i++) {
        memcpy(&next, terms + done + i * (LANES / 4), sizeof next);
        sums[i] += next;
      }
    }
    next = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    sum = (next[0] + next[1]) + (next[2] + next[3]);
  }
  for (; done < count; done++) sum += terms[done];
  return sum;
}

// Adds each element to the sum of its line.
INLINE void add_up(const Tile *tile, real *restrict sums, const real *restrict elements) {
  const int outers = tile->outers, depth = tile->depth, columns = tile->columns;
  for (int outer = 0; outer < outers; outer++, sums += columns) {
    if (columns == 1) {
      *sums += total(elements + outer * depth, depth);
      continue;
    }
    for (int i = 0; i < depth; i++) {
      const real *terms = elements + (outer * depth + i) * columns;
#pragma omp simd
      for (int column = 0; column < columns; column++) sums[column] += terms[column];
    }
  }
}

INLINE real greater(real a, real b) {
  return sizeof(real) == sizeof(f32) ? max_f32(a, b) : (real)max_f64(a, b);
}

INLINE real greatest(const real *terms, int count) {
  real found = -INFINITY;
  int done = 0;
  if (count >= LANES) {
    real lanes[LANES];
    memcpy(lanes, terms, sizeof lanes);
    for (done = LANES; done + LANES <= count; done += LANES)
      EACH_LANE(i, 0) lanes[i] = greater(lanes[i], terms[done + i]);
#pragma GCC unroll 4
    for (int half = LANES / 2; half > 0; half /= 2) {
#pragma omp simd
      for (int i = 0; i < half; i++) lanes[i] = greater(lanes[i], lanes[half + i]);
    }
    found = lanes[0];
  }
  for (; done < count; done++) found = greater(found, terms[done]);
  return found;
}

// Raises the maximum of each line to that of its elements.
INLINE void keep_greatest(const Tile *tile, real *restrict maxima, const real *restrict elements) {
  const int outers = tile->outers, depth = tile->depth, columns = tile->columns;
  for (int outer = 0; outer < outers; outer++, maxima += columns) {
    if (columns == 1) {
      *maxima = greater(*maxima, greatest(elements + outer * depth, depth));
      continue;
    }
    for (int i = 0; i < depth; i++) {
      const real *terms = elements + (outer * depth + i) * columns;
#pragma omp simd
      for (int k = 0; k < columns; k++) maxima[k] = greater(maxima[k], terms[k]);
    }
  }
}
