// Moves tables to huge pages, on which a random row's address is translated far sooner. Large
// temporaries get them too, for fewer page faults.
//
// XLA allocates a table, so this can only be asked for afterwards, and it costs a copy. Nothing is
// remembered about a table, whose address may be another's by the next step. Instead each call has
// a chance of asking for one piece of it, in proportion to the bytes that the call visits. Asking
// again for a piece that has moved costs next to nothing.
#if defined(__linux__) && !defined(ON_HOST)  // A table on the host has been given its pages.
#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>

enum {
  HUGE_PAGE = 2 << 20,
  SHORTEST_TABLE = 32 << 20,  // In bytes. A shorter table may share its pages with the heap.
  SHORTEST_RESULT = 8 << 20,
  PIECE = 256 << 20,          // At most so much is copied at once.
  ASKED_FOR_EACH_VISITED = 4,
  COLLAPSE = 25,  // MADV_COLLAPSE, from Linux 6.1, which older headers lack.
};

// MADV_COLLAPSE ignores the system's setting, so it is checked here.
static bool system_allows_huge_pages(void) {
  char modes[64] = "";
  FILE *file = fopen("/sys/kernel/mm/transparent_hugepage/enabled", "re");
  if (!file) return false;
  const bool was_read = fgets(modes, sizeof modes, file);
  fclose(file);
  return was_read && !strstr(modes, "[never]");
}

// Returns multiples of the golden ratio modulo 1. If n tables take turns to draw, each gets every
// nth multiple, and those too are spread evenly over [0, 1).
static double next_draw(void) {
  static _Atomic u32 draws;
  return (u32)(++draws * 0x9e3779b9u) * 0x1p-32;
}

static inline void ask_for_huge_pages(char *table, int64_t bytes, int64_t visited_bytes) {
  static _Atomic bool cannot_collapse;  // Then marked pages are left for Linux to move, slowly.
  if (bytes < SHORTEST_TABLE || visited_bytes == 0) return;
  const int64_t pieces = divide_up(bytes, PIECE);
  const int64_t calls_for_all = divide_up(bytes, ASKED_FOR_EACH_VISITED * visited_bytes);
  const int64_t piece = next_draw() * (calls_for_all > pieces ? calls_for_all : pieces);
  if (piece >= pieces || !system_allows_huge_pages()) return;

  const int64_t first = -(uintptr_t)table % HUGE_PAGE + piece * PIECE;
  const int64_t length = least(PIECE, (bytes - first) / HUGE_PAGE * HUGE_PAGE);
  if (length <= 0 || madvise(table + first, length, MADV_HUGEPAGE) || cannot_collapse) return;
  if (madvise(table + first, length, COLLAPSE) && errno != EAGAIN) cannot_collapse = true;
}

// Large temporaries are mapped anew for each step, and every small page of them costs a fault.
INLINE void prefer_huge_pages(void *result, int64_t bytes) {
  const int64_t first = -(uintptr_t)result % HUGE_PAGE;
  if (bytes >= SHORTEST_RESULT)
    madvise((char *)result + first, (bytes - first) / HUGE_PAGE * HUGE_PAGE, MADV_HUGEPAGE);
}
#else
INLINE void ask_for_huge_pages(char *table, int64_t bytes, int64_t visited_bytes) {}
INLINE void prefer_huge_pages(void *result, int64_t bytes) {}
#endif
