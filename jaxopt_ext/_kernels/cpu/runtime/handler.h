// The function that XLA calls: a step on any number of leaves. call.py lays out its operands.
#include "ffi.h"
#include "pages.h"
#include "runs.h"
#include "terms.h"
#include "threads.h"
#include "leaf.h"
#include "gradient.h"
#include "walk.h"

typedef struct {
  Scalars scalars;
  int64_t leaf_count;
  Leaf leaves[];
} Step;

static void read_operands(Step *step, const XLA_FFI_CallFrame *frame, const Geometry *geometries) {
  void **operands = frame->args.args, **results = frame->rets.rets;
  step->scalars.floats = take(&operands);
  step->scalars.integers = take(&operands);
  step->scalars.history = take(&operands);
  const u32 *salts = take(&operands), *first_rows = take(&operands);
  for (int64_t i = 0; i < step->leaf_count; i++) {
    Leaf *leaf = &step->leaves[i];
    *leaf = (Leaf){.is = geometries[i], .salt = salts[i], .first_row = first_rows[i]};
    leaf->grad = take(&operands);
    if (leaf->is.bags >= 0) {
      leaf->bags = take(&operands);
      leaf->weights = take(&operands);
    }
    if (leaf->is.kind != DENSE) {
      leaf->id_count = ((XLA_FFI_Buffer *)*operands)->dims[0];
      leaf->ids = take(&operands);
    }
    for (int k = 0; k < ARRAYS; k++) {  // An array that is read and written has one buffer.
      if (ARRAY[k].read) leaf->arrays[k] = take(&operands);
      if (ARRAY[k].written) leaf->arrays[k] = take(&results);
    }
    if (RETURNS_UPDATE && leaf->is.kind == LISTED_ROWS) leaf->merged_ids = take(&results);
  }
}

static void prepare_pages(const Leaf *leaf) {
  for (int k = 0; k < ARRAYS; k++) {
    const int64_t row_bytes = ARRAY[k].size * (ARRAY[k].per_row ? 1 : leaf->is.width);
    if (ARRAY[k].read)
      ask_for_huge_pages(leaf->arrays[k], leaf->is.rows * row_bytes, leaf->id_count * row_bytes);
  }
}

static void prepare_leaf(Leaf *leaf) {
  if (leaf->is.kind == LISTED_ROWS) prepare_pages(leaf);
  if (leaf->is.kind != DENSE) list_rows(leaf);
  cut(leaf);
  leaf->is_prepared = true;
}

static const Leaf *leaf_of_chunk(const Step *step, int64_t chunk) {
  const Leaf *leaf = step->leaves;
  while (chunk >= leaf->first_chunk + leaf->chunks) leaf++;
  return leaf;
}

// The first tasks each prepare a leaf, which sorts its ids. The others each update a chunk, which
// is a range of one leaf's tiles. Tasks begin in order, so a chunk waits only for work that is
// under way. With both kinds in one queue, the time that threads take to wake overlaps the sort.
static void do_task(void *context, int64_t task) {
  Step *step = context;
  if (task < step->leaf_count) {
    prepare_leaf(&step->leaves[task]);
    return;
  }
  const int64_t chunk = task - step->leaf_count;
  const Leaf *leaf = leaf_of_chunk(step, chunk);
  while (!leaf->is_prepared) sched_yield();
  update_chunk(leaf, step->scalars, chunk - leaf->first_chunk);
}

// Returns false, with nothing written, if memory runs out.
static bool run_step(Step *step, const XLA_FFI_CallFrame *frame) {
  size_t bytes = 0;
  for (int64_t i = 0; i < step->leaf_count; i++) bytes += bytes_for_runs(step->leaves[i].id_count);
  char *memory = malloc(bytes);
  if (!memory) return false;

  char *unused = memory;
  int64_t chunks = 0, cost = 0;
  for (Leaf *leaf = step->leaves; leaf < step->leaves + step->leaf_count; leaf++) {
    leaf->run_memory = unused;
    unused += bytes_for_runs(leaf->id_count);
    leaf->first_chunk = chunks;
    leaf->chunks = chunks_for(cost_of(leaf));
    chunks += leaf->chunks;
    cost += cost_of(leaf);
  }
  share(frame, cost / COST_OF_CHUNK, step->leaf_count + chunks, do_task, step);
  free(memory);
  return true;
}

XLA_FFI_Error *handler(XLA_FFI_CallFrame *frame) {
  if (gave_version(frame)) return NULL;
  const XLA_FFI_Array *geometries = attribute(frame);
  const int64_t leaf_count = geometries->size * sizeof(int64_t) / sizeof(Geometry);
  Step *step = malloc(sizeof(Step) + leaf_count * sizeof(Leaf));
  bool done = false;
  if (step) {
    step->leaf_count = leaf_count;
    read_operands(step, frame, geometries->data);
    done = run_step(step, frame);
    free(step);
  }
  return done ? NULL : out_of_memory(frame);
}
