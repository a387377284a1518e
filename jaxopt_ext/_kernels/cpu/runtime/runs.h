// Sorts ids into runs of equal ones. Only integers move here; the rows stay where they are.
#include <stdlib.h>

enum { DIGIT_BITS = 11, MOST_PASSES = 3 };  // A radix sort whose counts fit in the L1 cache.

typedef struct {
  i32 id;
  i32 position;  // Where the id stood in the input, which tells its row of the gradient.
} Entry;

// Run k is entries[starts[k] : starts[k + 1]], in the order in which the ids were given.
typedef struct {
  int64_t count;
  const i32 *ids, *starts;
  const Entry *entries;
} Runs;

static size_t bytes_for_runs(int64_t count) { return 2 * (count + 1) * sizeof(Entry); }

// How many ids have each digit, and then where the next of them goes.
typedef i32 Places[1 << DIGIT_BITS];

static void sort_by_digit(Entry *restrict to, const Entry *restrict from, int64_t count,
                          i32 *restrict places, int shift, i32 mask) {
  for (i32 digit = 0, start = 0; digit <= mask; digit++) {
    const i32 size = places[digit];
    places[digit] = start;
    start += size;
  }
  for (int64_t i = 0; i < count; i++) {
    const i32 place = places[from[i].id >> shift & mask]++;
    to[place] = from[i];
    __builtin_prefetch((const void *)((uintptr_t)(to + place) + CACHE_LINE), 1);
  }
}

// Returns whichever of the two arrays holds the result. Equal ids keep their order.
static Entry *sort(Entry *entries, Entry *other, int64_t count, int bits) {
  const int passes = divide_up(bits, DIGIT_BITS), digit_bits = divide_up(bits, passes);
  const i32 mask = (1 << digit_bits) - 1;
  Places places[MOST_PASSES];
  for (int pass = 0; pass < MOST_PASSES; pass++) memset(places[pass], 0, (mask + 1) * sizeof(i32));
  for (int64_t i = 0; i < count; i++) {
    const i32 id = entries[i].id;
    places[0][id & mask]++;
    if (passes > 1) places[1][id >> digit_bits & mask]++;
    if (passes > 2) places[2][id >> 2 * digit_bits]++;
  }
  for (int pass = 0; pass < passes; pass++) {
    sort_by_digit(other, entries, count, places[pass], pass * digit_bits, mask);
    Entry *spare = entries;
    entries = other;
    other = spare;
  }
  return entries;
}

// Returns the runs in rising order. An id outside [0, rows) is padding, and is dropped.
// If `positions` is given, the entries carry its values instead of the ids' indices.
static Runs find_runs(const i32 *ids, const i32 *positions, int64_t count, int64_t rows,
                      void *memory) {
  Entry *const first = memory, *const second = first + count + 1;
  int64_t listed = 0;
  i32 all_bits = 0, previous = 0;
  bool sorted = true;
  for (int64_t i = 0; i < count; i++) {
    i32 id = ids[i];
    if (id < 0 || id >= rows) continue;
    first[listed++] = (Entry){id, positions ? positions[i] : (i32)i};
    all_bits |= id;
    sorted &= id >= previous;
    previous = id;
  }
  Entry *entries = sorted ? first : sort(first, second, listed, 32 - __builtin_clz(all_bits));
  Entry *other = entries == first ? second : first;

  i32 *distinct = (i32 *)other, *starts = distinct + count + 1;
  int64_t runs = 0;
  previous = -1;
  for (int64_t i = 0; i < listed; i++) {  // A branch here would often be mispredicted.
    distinct[runs] = entries[i].id;
    starts[runs] = (i32)i;
    runs += entries[i].id != previous;
    previous = entries[i].id;
  }
  starts[runs] = (i32)listed;
  return (Runs){runs, distinct, starts, entries};
}

// Returns the first run whose id is `id` or more.
INLINE int64_t first_run_from(const Runs *runs, int64_t id) {
  int64_t low = 0, high = runs->count;
  while (low < high) {
    int64_t middle = (low + high) / 2;
    if (runs->ids[middle] < id) low = middle + 1;
    else high = middle;
  }
  return low;
}
