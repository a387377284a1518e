// Moves the bytes of a step and does nothing else: the ids come sorted, and there is no formula.
// The compiler is given WIDTH and TABLES, and how to prefetch: a PIECE of a row at a time, AHEAD rows
// before it is needed.
#include <stdint.h>

typedef float Row[WIDTH];

enum { LINE = 16 };  // Floats in a line of the cache.

static inline void fetch(const float *piece) {
  for (int i = 0; i < PIECE; i += LINE) __builtin_prefetch(piece + i, 0, 2);
}

static inline void add(float *restrict to, const float *restrict from) {
#pragma omp simd
  for (int i = 0; i < PIECE; i++) to[i] += from[i];
}

// Reads the rows of each bag, and writes their sum. `ids` has AHEAD more than it uses.
void look_up(Row *sums, Row *table, const int32_t *ids, int bags, int length) {
#pragma omp parallel for
  for (int bag = 0; bag < bags; bag++) {
    Row sum = {0};
    for (int i = bag * length; i < (bag + 1) * length; i++) {
      for (int at = 0; at < WIDTH; at += PIECE) {
        fetch(table[ids[i + AHEAD]] + at);
        add(sum + at, table[ids[i]] + at);
      }
    }
    for (int i = 0; i < WIDTH; i++) sums[bag][i] = sum[i];
  }
}

// Reads `grad[sources[i]]`, and reads and writes the row `ids[i]` of each table.
void update(Row **tables, Row *grad, const int32_t *ids, const int32_t *sources, int count) {
#pragma omp parallel for
  for (int i = 0; i < count; i++) {
    for (int at = 0; at < WIDTH; at += PIECE) {
      fetch(grad[sources[i + AHEAD]] + at);
      for (int k = 0; k < TABLES; k++) {
        fetch(tables[k][ids[i + AHEAD]] + at);
        add(tables[k][ids[i]] + at, grad[sources[i]] + at);
      }
    }
  }
}
